"""EAGLE-3 heads: their wiring, their published forms, and those that do not fit."""

import json

import pytest
import torch
from safetensors.torch import load_file

from compiled_lora import ConfigError
from tests.models import VOCAB, generate
from tests.speculation.conftest import greedy
from tests.speculation.eagle import CONFIG, Head

IDS = "eagle_aux_hidden_state_layer_ids"


def assert_drafts_match(setup, llm, head, lora=None):
    proposer, proposals = llm.llm_engine.core.speculator.proposer, []
    propose = proposer.propose

    def record(contexts):
        drafts = propose(contexts)
        proposals.extend(
            (list(c.token_ids), d.token_ids) for c, d in zip(contexts, drafts, strict=True)
        )
        return drafts

    proposer.propose = record
    # The longest takes two steps to catch up on, and the second time it is in the prefix cache.
    for _ in range(2):
        generate(llm, [lora], [1, 9, 150], [greedy(count) for count in (9, 6, 7)])
    assert {len(drafts) for _, drafts in proposals} >= {2, 3}
    with setup.oracle.adapted(lora) as target:
        for tokens, drafts in proposals:
            assert drafts == head.draft(tokens, len(drafts), target)


def test_drafts_are_the_references_and_follow_the_adapter(setup):
    assert_drafts_match(setup, setup.start("eagle3"), setup.head, setup.loras[0])


def test_a_trained_head_is_accepted_and_a_miswired_one_is_not(setup, tmp_path):
    def rate(**speculative):
        llm = setup.start("eagle3", {"num_speculative_tokens": 1} | speculative)
        generate(llm, [None], [4] * 16, greedy(16))
        return llm.speculation_stats[None].rate

    def unmapped(tensors):
        return tensors | {"d2t": tensors["d2t"] * 0}

    assert rate() > 0.4  # chance is 1 in 320
    assert rate(model=setup.head.save(tmp_path / "unmapped", unmapped)) < 0.1


def random_head(setup, **options):
    torch.manual_seed(1)
    return Head(setup.oracle.base, torch.arange(VOCAB), **options)


def test_specforges_layer_ids_and_a_pickle_with_its_own_embedding(setup, tmp_path):
    head = random_head(setup, layers=(1, 3, 7))
    folder = head.save(tmp_path / "head", eagle_config={IDS: [0, 2, 6]}, model_type="qwen3")
    tensors = load_file(folder / "model.safetensors")
    table = torch.nn.Embedding(VOCAB, 64)
    head.target = [type("Own", (), {"get_input_embeddings": lambda _: table})()]
    torch.save(tensors | {"embed_tokens.weight": table.weight.data}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_drafts_match(setup, setup.start("eagle3", {"model": folder}), head)


def test_the_speculators_form_with_the_whole_vocabulary(setup, tmp_path):
    def renamed(tensors):
        kept = {k: v for k, v in tensors.items() if k not in ("d2t", "t2d")}
        return {key.replace("midlayer", "layers.0"): value for key, value in kept.items()}

    head = random_head(setup, layers=(1, 3, 7), norms_residual=True)
    folder = head.save(tmp_path / "head", renamed)
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": CONFIG}
    (folder / "config.json").write_text(json.dumps(config | {IDS: [1, 3, 7]}))
    assert_drafts_match(setup, setup.start("eagle3", {"model": folder}), head)


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        (dict, {"target_hidden_size": 32}, "hidden_size of 32, and the target's is 64"),
        (dict, {"vocab_size": 400}, "vocab_size of 400"),
        (dict, {IDS: [1, 2, 8]}, "the target has 8 layers"),
        (dict, {IDS: [1, 2]}, "another shape .* fc.weight"),
        (dict, {"fc_norm": True}, "it uses fc_norm"),
        (lambda t: {k: v for k, v in t.items() if k != "d2t"}, {}, "it lacks d2t"),
        (lambda t: t | {"d2t": t["d2t"] + 99}, {}, "outside the target's vocabulary"),
        (lambda t: t | {"layers.1.mlp.up_proj.weight": torch.ones(1)}, {}, "unknown .*layers.1"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(setup, tmp_path, tensors, changes, message):
    with pytest.raises(ConfigError, match=message):
        setup.start("eagle3", {"model": setup.head.save(tmp_path / "head", tensors, **changes)})


def test_a_missing_head_and_a_whole_model_are_refused(setup, tmp_path):
    with pytest.raises(ConfigError, match="cannot load the EAGLE-3 head"):
        setup.start("eagle3", {"model": tmp_path})
    with pytest.raises(ConfigError, match=r"it lacks .*fc.weight"):
        setup.start("eagle3", {"model": setup.model})
