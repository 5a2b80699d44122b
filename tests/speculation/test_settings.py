import json
import shutil

import pytest

from compiled_lora import LLM, ConfigError
from compiled_lora.cli import main
from tests.models import generate, make_model
from tests.server.conftest import serving, text_model  # noqa: F401
from tests.speculation.conftest import SETTINGS, greedy

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "must be a dict"),
        ({"method": "ngram"}, "it needs num_speculative_tokens"),
        (NGRAM | {"method": "medusa"}, "method must be one of ngram, draft_model, eagle3"),
        (NGRAM | {"method": ["ngram"]}, "method must be one of"),
        (NGRAM | {"method": "eagle3"}, "needs a model"),
        (NGRAM | {"model": "draft"}, "model has no meaning with the method 'ngram'"),
        (NGRAM | {"num_speculative_tokens": 0}, "between 1 and 32"),
        (NGRAM | {"prompt_lookup_min": 3, "prompt_lookup_max": 2}, "exceeds prompt_lookup_max"),
        (NGRAM | {"fly_window_size": 2}, "fly_window_size: not supported"),
        (NGRAM | {"rejection_sample_method": "synthetic"}, "rejection_sample_method other than"),
    ],
)
def test_a_bad_config_names_its_fault(config, message):
    with pytest.raises(ConfigError, match=f"speculative_config.*{message}"):
        LLM("never-read", speculative_config=config)


def test_a_step_must_hold_every_requests_drafts(setup):
    message = r"max_num_seqs \(26\).*\(3\).*max_num_batched_tokens \(100\): raise .* to 104"
    with pytest.raises(ConfigError, match=message):
        setup.start("ngram", max_num_seqs=26)
    setup.start("ngram", max_num_seqs=25)


def test_a_draft_must_have_the_targets_vocabulary(setup, text_model, tmp_path):  # noqa: F811
    padded = make_model(tmp_path / "padded", vocab_size=384)
    with pytest.raises(
        ConfigError, match="does not fit the target: it has 384 tokens, and not 320"
    ):
        setup.start("draft_model", {"model": padded})

    config = NGRAM | {"method": "draft_model", "model": padded, "adaptive": False}
    for path in text_model.glob("tokenizer*"):
        shutil.copy(path, padded)
    llm = LLM(text_model, speculative_config=config, **SETTINGS)
    generate(llm, [None], [3] * 8, greedy())
    assert llm.speculation_stats[None].num_drafts > 100

    path = padded / "tokenizer.json"
    path.write_text(path.read_text().replace('"w7"', '"other"'))
    with pytest.raises(ConfigError, match="tokenizers differ in 1 tokens, such as 'other'"):
        LLM(text_model, speculative_config=config, **SETTINGS)


def test_a_draft_as_costly_as_its_target_is_never_run(setup):
    llm = setup.start("draft_model", {"adaptive": True})
    generate(llm, [None], [5], greedy())
    assert llm.speculation_stats == {}


def test_explain_looks_up_the_draft_too(setup, tmp_path, capsys):
    config = NGRAM | {"method": "eagle3", "model": str(setup.head.save(tmp_path / "head"))}
    flags = ["--speculative-config", json.dumps(config), "--cache-dir", str(tmp_path / "cache")]
    with pytest.raises(SystemExit):
        main(["cache", "explain", str(setup.model), *flags])
    target, draft = capsys.readouterr().out.splitlines()
    assert (target[:5], draft[:12]) == ("miss:", "draft: miss:")


def test_the_server_streams_whole_answers_and_counts_drafts(text_model, llama):  # noqa: F811
    config = NGRAM | {"method": "draft_model", "model": str(text_model), "adaptive": False}
    flags = ["--speculative-config", json.dumps(config), "--max-num-seqs", 4]
    with serving(text_model, *flags, "--lora-modules", f"a={llama.loras[2].lora_path}") as server:
        request = {"model": "a", "prompt": "hi", "temperature": 0, "max_tokens": 30, "logprobs": 1}
        (whole,) = server.client.completions.create(**request).choices
        parts = [c.choices[0] for c in server.client.completions.create(stream=True, **request)]
        assert "".join(part.text for part in parts) == whole.text
        assert [t for part in parts for t in part.logprobs.tokens] == whole.logprobs.tokens
        assert len(parts) < len(whole.logprobs.tokens)
        assert server.metrics()["spec_decode_num_accepted_tokens_total"] > 0
        assert 'lora_name="a"' in server.http.get("/metrics").text
