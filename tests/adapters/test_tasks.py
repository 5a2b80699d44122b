"""Loading adapters that classify or embed. The tests of `classify` and `embed` run them."""

import json

import fsspec
import pytest
import torch

from compiled_lora import AdapterError, LoRAMix, LoRARequest
from tests.models import (
    VOCAB,
    edit_config,
    edit_tensors,
    make_adapter,
    make_task_adapter,
    make_whole_model,
    rename_keys,
)

SCORE = "base_model.model.score."


def classifier_in_pool(llm, folder):
    core = llm.llm_engine.core
    (lease,) = core.adapters.acquire([LoRARequest("head", 1, folder)])
    assert core.adapters.pool.acquire(lease.mix)
    core.executor.runner.pool.upload(core.adapters.pool.take_uploads())
    return core.executor.runner.pool.classifier(core.adapters.pool.placement(lease.mix[0].adapter))


@pytest.mark.parametrize("num_labels", [1, 5])
def test_a_classifier_reaches_the_pool(llama, eager, read, tmp_path, num_labels):
    adapted = make_task_adapter(llama.model, tmp_path, "SEQ_CLS", num_labels)
    adapter = read(tmp_path)
    assert (adapter.task, adapter.num_labels, adapter.labels) == ("classify", num_labels, ())
    weight, bias = classifier_in_pool(eager(), tmp_path)
    assert torch.equal(weight, adapted.score.modules_to_save["default"].weight)
    assert bias is None


def test_lora_on_a_classifier_is_merged_as_older_releases_of_peft_saved_it(llama, eager, tmp_path):
    make_task_adapter(llama.model, tmp_path, "SEQ_CLS", r=8, lora_alpha=16)
    weight, bias, a, b = torch.randn(3, 64), torch.randn(3), torch.randn(8, 64), torch.randn(3, 8)
    own = {"base_layer.weight": weight, "base_layer.bias": bias}
    own |= {"lora_A.weight": a, "lora_B.weight": b}
    own |= {f"original_module.{key}": torch.ones_like(each) for key, each in own.items()}
    edit_tensors(
        tmp_path,
        lambda t: {k: t[k] for k in t if SCORE not in k} | {SCORE + k: own[k] for k in own},
    )
    classifier = classifier_in_pool(eager(), tmp_path)
    torch.testing.assert_close(classifier.weight, weight + 2 * b @ a)
    assert torch.equal(classifier.bias, bias)


def test_a_classifier_and_its_labels_are_part_of_the_hash(llama, read, tmp_path):
    make_task_adapter(llama.model, tmp_path, "SEQ_CLS", 2)
    hashes = {read(tmp_path).content_hash}
    edit_tensors(tmp_path, lambda t: t | {SCORE + "weight": -t[SCORE + "weight"]})
    hashes.add(read(tmp_path).content_hash)
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {1: "unsafe", 0: "safe"}}))
    assert read(tmp_path).labels == ("safe", "unsafe")
    assert len(hashes | {read(tmp_path).content_hash}) == 3


def test_labels_at_a_url(llama, read, tmp_path):
    make_task_adapter(llama.model, tmp_path, "SEQ_CLS", 1)
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {0: "reward"}}))
    url = f"memory://{tmp_path.name}/reward"
    store = fsspec.filesystem("memory")
    store.pipe({f"{url}/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})
    assert read(url).labels == ("reward",)
    store.rm(url, recursive=True)


@pytest.mark.parametrize("names", [{0: "no", 1: "yes"}, {0: "no", 1: "yes", 2: None}])
def test_labels_that_do_not_fit_are_left_out_with_a_warning(llama, eager, tmp_path, caplog, names):
    make_task_adapter(llama.model, tmp_path, "SEQ_CLS", 3)
    (tmp_path / "config.json").write_text(json.dumps({"id2label": names}))
    engine = eager().llm_engine
    engine.add_lora(LoRARequest("head", 1, tmp_path))
    assert engine.core.adapters.find(1).labels == ()
    assert "id2label does not name just its 3 labels" in caplog.text


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("task_type", ["SEQ_CLS", "FEATURE_EXTRACTION"])
def test_a_pad_token_needs_no_head(tiny, tmp_path, family, task_type):
    make_task_adapter(tiny(family).model, tmp_path, task_type, vocab=VOCAB + 1)
    engine = tiny(family).engine().llm_engine
    engine.add_lora(LoRARequest("padded", 900, tmp_path))
    adapter = engine.core.adapters.find(900)
    engine.remove_lora(900)
    assert adapter.vocab_size == VOCAB + 1
    assert set(adapter.layout.vocabulary) == {"embedding_ids", "embedding_rows"}


def test_an_embedder_has_one_meaning_with_or_without_the_bodys_prefix(llama, read, tmp_path):
    settings = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]}
    make_task_adapter(llama.model, tmp_path, "FEATURE_EXTRACTION", **settings)
    bare = read(tmp_path)
    assert (bare.task, bare.num_labels, len(bare.adapted)) == ("embed", 0, 4)
    assert "model.norm.weight" in bare.replaced
    rename_keys(tmp_path, "base_model.model.", "base_model.model.model.")
    assert read(tmp_path).content_hash == bare.content_hash


def test_an_embedder_of_a_multimodal_model(engine_on, tmp_path):
    make_whole_model(tmp_path / "model", "gemma3")
    make_task_adapter(tmp_path / "model", tmp_path, "FEATURE_EXTRACTION", target_modules=["q_proj"])
    engine = engine_on("cpu", tmp_path / "model").llm_engine
    engine.add_lora(LoRARequest("embedder", 1, tmp_path))
    assert len(engine.core.adapters.find(1).adapted) == 3


def test_an_embedder_leaves_the_head_out_with_a_warning(llama, eager, tmp_path, caplog):
    make_adapter(llama.model, tmp_path, target_modules=["q_proj", "lm_head"])
    edit_config(tmp_path, task_type="FEATURE_EXTRACTION")
    engine = eager().llm_engine
    engine.add_lora(LoRARequest("embedder", 1, tmp_path))
    assert "lm_head.weight" not in engine.core.adapters.find(1).adapted
    assert "such as base_model.model.lm_head" in caplog.text


def test_a_saved_classifier_tells_the_task_if_the_config_does_not(llama, read, tmp_path):
    make_task_adapter(llama.model, tmp_path, None, 1, modules_to_save=["score"])
    assert read(tmp_path).task == "classify"


@pytest.mark.parametrize(
    ("config", "score", "message"),
    [
        ({"task_type": "CAUSAL_LM"}, None, "set that to 'SEQ_CLS'"),
        ({"task_type": "FEATURE_EXTRACTION"}, None, "set that to 'SEQ_CLS'"),
        ({"alora_invocation_tokens": [5]}, None, "only with the task_type CAUSAL_LM"),
        ({}, torch.ones(3, 65), r"score.weight is \[3, 65\], not \[3, 64\]"),
        ({}, torch.ones(0, 64), r"score.weight is \[0, 64\]"),
        ({}, torch.ones(()), r"score.weight is \[\]"),
        ({}, torch.full((3, 64), torch.nan), "NaN or infinite .* its classifier"),
    ],
)
def test_refusals(llama, read, tmp_path, config, score, message):
    make_task_adapter(llama.model, tmp_path, "SEQ_CLS")
    edit_config(tmp_path, **config)
    edit_tensors(tmp_path, lambda t: t if score is None else t | {SCORE + "weight": score})
    with pytest.raises(AdapterError, match=message):
        read(tmp_path)


def test_mixes(llama, eager, tmp_path):
    def make(lora_id, task_type):
        make_task_adapter(llama.model, tmp_path / str(lora_id), task_type, seed=lora_id)
        return LoRARequest(task_type, lora_id, tmp_path / str(lora_id))

    def mix(*parts):
        return manager.acquire([LoRAMix(parts)])[0].mix

    manager = eager().llm_engine.core.adapters
    plain = llama.loras[0]
    guard, reward = make(11, "SEQ_CLS"), make(12, "SEQ_CLS")
    embedder = make(13, "FEATURE_EXTRACTION")
    assert mix((plain, 0.5)).task == "generate"
    assert mix((plain, 0.5), (embedder, 0.5)).task == "embed"
    guarded = mix((plain, 0.5), (guard, 1))
    assert (guarded.task, guarded[0].adapter.num_labels) == ("classify", 3)
    for parts, message in [
        ([(guard, 0.5)], "scale must be 1"),
        ([(guard, 1), (reward, 1)], "only one may"),
        ([(guard, 1), (embedder, 1)], "one classifies and another embeds"),
    ]:
        with pytest.raises(AdapterError, match=message):
            mix(*parts)
