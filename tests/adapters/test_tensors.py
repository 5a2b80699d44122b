"""Adapters from tensors and from a live PeftModel: what is read, and what is refused."""

import dataclasses
import gc
import json
import weakref

import numpy as np
import peft
import pytest
import torch

from compiled_lora import AdapterError, LoRARequest, RequestError
from compiled_lora.adapters.loader import AdapterLoader
from compiled_lora.adapters.store import pinned_memory
from tests.adapters.test_kinds import KINDS
from tests.devices import DEVICES
from tests.models import (
    ADAPTERS,
    VOCAB,
    adapters_for,
    generate,
    load_base,
    make_model,
    make_peft_model,
    make_task_adapter,
    ours,
    perturb,
)

ALL = {"target_modules": "all-linear"}
MERGED_WHERE_IT_LIES = ("tables with dora", "added, lora")
"""Their products are summed on the tensors' device, and a GPU's order is not the host's."""


def loader_for(llm):
    return AdapterLoader(llm.llm_engine.core.executor.targets, 10**8)


def from_state_dict(model, adapter_name="default", **options):
    tensors = peft.get_peft_model_state_dict(model, adapter_name=adapter_name, **options)
    return LoRARequest.from_tensors("a", 1, tensors, model.peft_config[adapter_name])


def assert_packed_as_its_files(loader, request, folder, *, is_exact=True):
    saved = loader.load(LoRARequest("a", 1, folder))
    # Whatever is made on no device in particular is useless here, as it would be beside a GPU.
    with torch.device("meta"):
        loaded = loader.load(request)
    if is_exact:
        assert torch.equal(loaded.values.cpu().view(torch.uint8), saved.values.view(torch.uint8))
    else:
        torch.testing.assert_close(loaded.values.cpu(), saved.values, equal_nan=True)
    np.testing.assert_equal(loaded.adapter.layout, saved.adapter.layout)
    unique = dict.fromkeys(("content_hash", "layout", "labels"))
    assert vars(loaded.adapter) | unique == vars(saved.adapter) | unique
    return loaded


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
def test_every_kind_is_packed_as_its_files_are(engine_on, tmp_path, is_tied, device):
    model = make_model(tmp_path, "qwen3", tie_word_embeddings=is_tied, attention_bias=True)
    base = load_base(model)
    with engine_on(device, model) as llm:
        loader = loader_for(llm)
        for name, settings in (KINDS | ADAPTERS).items():
            live = make_peft_model(base, device=device, **settings)
            live.save_pretrained(tmp_path / name)
            is_exact = device == "cpu" or name not in MERGED_WHERE_IT_LIES
            for request in (LoRARequest.from_peft(name, 1, live), from_state_dict(live)):
                loaded = assert_packed_as_its_files(
                    loader, request, tmp_path / name, is_exact=is_exact
                )
                assert loaded.values.device.type == device, name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_update_is_packed_as_its_files_are(llama, engine_on, tmp_path, dtype, device):
    """From the second on, a cached plan packs it. The scales are not powers of two."""
    with engine_on(device, dtype="bfloat16") as llm:
        loader = loader_for(llm)
        for rank in (7, 16, 40):
            live = make_peft_model(llama.model, device=device, r=rank, lora_alpha=11, **ALL)
            live.to(dtype)
            for alpha in (11, 11, 13):
                live.peft_config["default"].lora_alpha = alpha
                perturb(live).save_pretrained(tmp_path)
                assert_packed_as_its_files(loader, LoRARequest.from_peft("a", 1, live), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "gpt2"])
def test_experts_and_other_families(tiny, tmp_path, family):
    loader = loader_for(tiny(family).engine())
    for settings in adapters_for(family).values():
        live = make_peft_model(tiny(family).model, **settings)
        live.save_pretrained(tmp_path)
        assert_packed_as_its_files(loader, LoRARequest.from_peft("a", 1, live), tmp_path)


@pytest.mark.parametrize("vocab", [None, VOCAB + 1])
@pytest.mark.parametrize("task_type", ["SEQ_CLS", "FEATURE_EXTRACTION"])
def test_heads(llama, tmp_path, task_type, vocab):
    live = make_task_adapter(llama.model, tmp_path, task_type, num_labels=2, vocab=vocab)
    live.config.id2label = {0: "safe", 1: "unsafe"}
    request = LoRARequest.from_peft("a", 1, live)
    loaded = assert_packed_as_its_files(loader_for(llama.engine()), request, tmp_path)
    assert loaded.adapter.labels == (("safe", "unsafe") if task_type == "SEQ_CLS" else ())


def test_one_of_several_adapters(llama, tmp_path):
    live = make_peft_model(llama.model, target_modules=["q_proj", "up_proj"], use_dora=True)
    live.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]))
    live.set_adapter("other")
    loader = loader_for(llama.engine())
    alone = make_peft_model(llama.model, target_modules=["q_proj", "up_proj"], use_dora=True)
    alone.save_pretrained(tmp_path / "alone")
    assert_packed_as_its_files(loader, LoRARequest.from_peft("a", 1, live), tmp_path / "alone")

    live = make_peft_model(llama.model, **ALL)
    live.add_adapter("ref", peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["norm"]))
    live.set_adapter("ref")
    perturb(live).save_pretrained(tmp_path)
    assert_packed_as_its_files(loader, LoRARequest.from_peft("a", 1, live), tmp_path)
    assert_packed_as_its_files(loader, LoRARequest.from_peft("a", 1, live, "ref"), tmp_path / "ref")


def test_wrapped_models_and_other_spellings(llama, tmp_path):
    live = make_peft_model(llama.model, **ALL)
    live.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    trained = {name: each for name, each in live.named_parameters() if each.requires_grad}
    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(live)
    finally:
        torch.distributed.destroy_process_group()
    for request in (
        LoRARequest.from_peft("a", 1, torch.compile(live, backend="eager")),
        LoRARequest.from_peft("a", 1, torch.compile(parallel, backend="eager")),
        LoRARequest.from_tensors("a", 1, trained, config),
        LoRARequest.from_tensors("a", 1, trained, dataclasses.asdict(live.peft_config["default"])),
        LoRARequest.from_tensors("a", 1, live.state_dict(), live.peft_config["default"].to_dict()),
    ):
        assert_packed_as_its_files(loader_for(llama.engine()), request, tmp_path)


def test_the_callers_autocast_does_not_round_doras_norms(llama, eager):
    live = make_peft_model(llama.model, use_dora=True, **ALL)
    llm = eager()
    with torch.autocast("cpu"), torch.inference_mode():
        llm.llm_engine.add_lora(request := LoRARequest.from_peft("a", 1, live))
    (output,) = generate(llm, [request], [30])
    torch.testing.assert_close(
        ours(output), llama.oracle.for_output(output, live), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("settings", [ALL, ALL | {"use_dora": True}], ids=["plain", "dora"])
def test_the_engine_keeps_a_copy_and_nothing_of_the_trainers(llama, eager, settings):
    llm = eager()
    live = make_peft_model(llama.model, **settings)
    request = LoRARequest.from_peft("a", 1, live)
    by_id = LoRARequest("a", 1, request.lora_path)
    before = ours(*generate(llm, [request], [30]))
    perturb(live)
    torch.testing.assert_close(ours(*generate(llm, [by_id], [30])), before)
    storages = [weakref.ref(each.untyped_storage()) for each in live.parameters()]
    del live, request
    gc.collect()
    assert not any(storage() for storage in storages)


def first_changed(change):
    return lambda tensors: tensors | {min(tensors): change(tensors[min(tensors)])}


class Sharded(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (first_changed(lambda t: t * torch.nan), {}, "NaN or infinite"),
        (first_changed(lambda t: t.T), {}, "shapes that do not fit"),
        (first_changed(lambda t: t.long()), {}, "not dense, in 16, 32 or 64-bit"),
        (first_changed(lambda t: t.to_sparse()), {}, "not dense"),
        (first_changed(lambda t: t.to("meta")), {}, "is on the meta device: gather"),
        (first_changed(lambda t: t.as_subclass(Sharded)), {}, "is a Sharded: gather"),
        (first_changed(lambda t: t.numpy()), {}, "must map names to tensors.*ndarray"),
        (lambda tensors: dict(sorted(tensors.items())[1:]), {}, "lack their lora_A"),
        (lambda tensors: tensors | {"stray": torch.ones(1)}, {}, "match nothing"),
        (lambda _: {}, {}, "holds no tensors"),
        (dict, {"r": 4}, "shapes that do not fit"),
        (dict, {"use_qalora": True}, "use_qalora=True is not supported"),
        (dict, {"lora_alpha": object()}, "its config cannot be JSON"),
    ],
)
def test_a_refused_update_leaves_the_old_weights(llama, change, config, message):
    engine = llama.engine().llm_engine
    tensors = peft.get_peft_model_state_dict(make_peft_model(llama.model, **ALL))
    sound = {"r": 8, "lora_alpha": 8}
    engine.add_lora(LoRARequest.from_tensors("a", 800, tensors, sound, load_inplace=True))
    old = engine.core.adapters.find(800)
    with pytest.raises(AdapterError, match=message):
        engine.add_lora(LoRARequest.from_tensors("a", 800, change(tensors), sound | config, True))
    assert engine.core.adapters.find(800) is old
    engine.remove_lora(800)


def test_mistaken_arguments(llama):
    live = make_peft_model(llama.model, target_modules=["lm_head"])
    for make, message in [
        (lambda: LoRARequest.from_peft("a", 1, llama.oracle.base), "must be a PeftModel"),
        (lambda: LoRARequest.from_peft("a", 1, live, "ref"), "no adapter 'ref', only .*default"),
        (lambda: LoRARequest.from_peft("a", 1, live, True), "adapter_name must be text"),
        (lambda: LoRARequest.from_peft("a", 0, live), "lora_int_id must be at least 1"),
        (lambda: LoRARequest.from_tensors("a", 1, live, {}), "must be a state dict"),
        (lambda: LoRARequest.from_tensors("a", 1, {}, "config.json"), "a LoraConfig or a dict"),
    ]:
        with pytest.raises(RequestError, match=message):
            make()
    live.merge_adapter()
    with pytest.raises(AdapterError, match="unmerge_adapter"):
        llama.engine().llm_engine.add_lora(LoRARequest.from_peft("a", 800, live))


def test_one_id_may_have_many_requests_but_one_origin(llama, eager):
    llm = eager()
    live, other = (make_peft_model(llama.model, seed, **ALL) for seed in (1, 2))
    generate(llm, [LoRARequest.from_peft("a", 1, live) for _ in range(2)], [5, 5])
    with pytest.raises(RequestError, match="is given to both"):
        generate(llm, [LoRARequest.from_peft("a", 1, each) for each in (live, other)], [5, 5])


def test_a_forgotten_load_inplace_is_warned_of(llama, eager, caplog):
    engine = eager().llm_engine
    live = make_peft_model(llama.model, **ALL)
    request = LoRARequest.from_peft("a", 1, live)
    assert [engine.add_lora(request), engine.add_lora(request)] == [True, False]
    assert "load_inplace" not in caplog.text
    assert not engine.add_lora(LoRARequest.from_peft("a", 1, perturb(live)))
    assert "or set load_inplace" in caplog.text


@pytest.fixture
def on_gpu(engine_on):
    return engine_on("cuda")


def assert_gives_pefts_numbers(llama, llm, request, live):
    (output,) = generate(llm, [request], [30])
    expected = llama.oracle.for_output(output, live.cpu())
    torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


@pytest.mark.gpu
def test_from_the_same_gpu_nothing_goes_by_the_host(llama, on_gpu, monkeypatch):
    monkeypatch.delattr(pinned_memory, "zeros")
    live = make_peft_model(llama.model, device="cuda", **ALL)
    for _ in range(3):
        request = LoRARequest.from_peft("a", 1, perturb(live.cuda()), load_inplace=True)
        assert_gives_pefts_numbers(llama, on_gpu, request, live)


@pytest.mark.gpu
def test_a_read_follows_the_trainers_stream_and_ends_before_its_next_write(llama, on_gpu):
    live = make_peft_model(llama.model, device="cuda", **ALL)
    trained = [each.data for each in live.parameters() if each.requires_grad]
    expected = [each.clone() for each in trained]

    def write(values):
        for tensor, value in zip(trained, values, strict=True):
            tensor.copy_(value)

    spoilt = [each * torch.nan for each in trained]
    write(spoilt)
    torch.cuda.synchronize()
    with torch.cuda.stream(trainers := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # noqa: SLF001
        write(expected)
        request = LoRARequest.from_peft("a", 1, live)
    on_gpu.llm_engine.add_lora(request)
    with torch.cuda.stream(trainers):
        write(spoilt)
    torch.cuda.synchronize()
    write(expected)
    assert_gives_pefts_numbers(llama, on_gpu, request, live)


@pytest.mark.gpu
def test_the_host_packs_if_the_device_is_full(llama, on_gpu, monkeypatch, caplog):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    live = make_peft_model(llama.model, device="cuda", **ALL)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros", fail)
        on_gpu.llm_engine.add_lora(request := LoRARequest.from_peft("a", 1, live))
    assert "no room to pack" in caplog.text
    assert_gives_pefts_numbers(llama, on_gpu, request, live)
