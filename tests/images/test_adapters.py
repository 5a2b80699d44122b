"""What adapters may do to the tower and the connector."""

import copy
import itertools
import json
import re
import shutil

import fsspec
import peft
import pytest
import torch

from compiled_lora import AdapterError, LoRAMix, LoRARequest
from compiled_lora.cli import main
from tests.adapters.test_multimodal import with_old_config, with_old_keys
from tests.images.vision import CHATS, ask, num_encoded, photo, unscored, user
from tests.models import (
    VOCAB,
    edit_tensors,
    make_adapter,
    make_peft_model,
    make_task_adapter,
    ours,
)

CHAT = CHATS[2]
TOWER_ONLY = {"target_modules": ["fc1", "linear_1"]}
ADAPTERS = {
    "the tower alone": ("llava", TOWER_ONLY),
    "dora": ("llava", {"target_modules": "all-linear", "use_dora": True}),
    "biases": ("llava", TOWER_ONLY | {"bias": "all", "lora_bias": True}),
    "patterns": (
        "llava",
        TOWER_ONLY | {"rank_pattern": {"linear_1": 21}, "alpha_pattern": {r"layers\.0.*fc1": 50}},
    ),
    "a parameter": ("llava", {"target_modules": [], "target_parameters": ["linear_2.weight"]}),
    "a saved connector": (
        "gemma3",
        {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"]},
    ),
    "a saved merger": ("qwen3_vl", {"target_modules": ["qkv"], "modules_to_save": ["merger"]}),
    "a convolution and a table": (
        "gemma3",
        {"target_modules": ["patch_embedding", "position_embedding"], "use_dora": True},
    ),
    "a convolution in time": ("qwen3_vl", {"target_modules": ["proj"], "lora_bias": True}),
    "the tokens' table too": ("gemma3", {"target_modules": ["embed_tokens", "fc2"]}),
}
_ids = itertools.count(100)


def request(folder):
    return LoRARequest("a", next(_ids), folder)


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_kind_matches_peft_and_leaves_the_tower_as_it_was(vision, tmp_path, name):
    family, settings = ADAPTERS[name]
    setup = vision(family)
    llm = setup.shared_engine()
    llm.reset_prefix_cache()
    lora = request(make_adapter(setup.whole, tmp_path, **settings))
    (adapted,), (plain,) = ask(llm, CHAT, lora), ask(llm, CHAT)
    setup.oracle.assert_sees(CHAT, adapted)
    setup.oracle.assert_sees(CHAT, plain)
    assert (ours(adapted) - setup.oracle.expected(CHAT, adapted, None)).abs().max() > 2e-2


def test_the_names_of_transformers_4(vision, tmp_path):
    setup = vision("llava")
    make_adapter(
        setup.whole,
        tmp_path,
        modules_to_save=["multi_modal_projector"],
        **TOWER_ONLY | {"target_modules": ["fc1", "q_proj"]},
    )
    (expected,) = ask(setup.shared_engine(), CHAT, request(tmp_path))
    with_old_keys(tmp_path)
    with_old_config(tmp_path)
    (actual,) = ask(setup.shared_engine(), CHAT, request(tmp_path))
    torch.testing.assert_close(ours(actual), ours(expected))


def test_a_scaled_mix(vision):
    setup = vision("mistral3")
    first, second = setup.loras
    (output,) = ask(setup.shared_engine(), CHAT, LoRAMix([(first, 0.5), (second, -1.5)]))
    both = peft.PeftModel.from_pretrained(copy.deepcopy(setup.whole), first.lora_path, "a")
    both.load_adapter(second.lora_path, "b")
    both.base_model.set_adapter(["a", "b"])
    for layer in both.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("a", 0.5)
            layer.set_scale("b", -1.5)
    expected = setup.oracle.expected(CHAT, output, both)
    torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


def test_a_trainers_update_reaches_an_image_that_was_cached(vision):
    setup = vision("qwen2_5_vl")
    chat = [user(photo(8), "x" * 100)]
    for seed in (1, 2):
        live = make_peft_model(setup.whole, seed, target_modules=["qkv"])
        lora = LoRARequest.from_peft("live", 99, live, load_inplace=True)
        (output,) = ask(setup.shared_engine(), chat, lora, unscored())
        expected = setup.oracle.expected(chat, output, live)
        torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


def test_adapters_that_leave_the_tower_alone_share_an_images_features(vision, tmp_path):
    setup = vision("llava")
    llm = setup.engine()
    on_text = request(make_adapter(setup.whole, tmp_path, target_modules=["gate_proj"]))
    for output in ask(llm, [CHAT] * 4, [None, on_text, setup.loras[0], setup.loras[0]]):
        setup.oracle.assert_sees(CHAT, output)
    assert num_encoded(llm) == 2


def test_the_pool_has_room_for_the_tower(vision, tmp_path):
    setup = vision("llava")
    lora = request(
        make_adapter(setup.whole, tmp_path, r=16, use_dora=True, target_modules="all-linear")
    )
    setup.oracle.assert_sees(CHAT, *ask(setup.engine(max_loras=1, max_lora_rank=16), CHAT, lora))


@pytest.mark.parametrize(
    ("settings", "change", "reason"),
    [
        ({}, lambda key, t: t[:, :-1] if "fc1.lora_A" in key else t, "shapes that do not fit"),
        ({}, lambda key, t: t / 0 if "linear_1" in key else t, "NaN or infinite.*linear_1"),
        ({"alora_invocation_tokens": [5]}, lambda _, t: t, "LoRA on the vision tower"),
    ],
)
def test_a_faulty_adapter_is_refused(vision, tmp_path, settings, change, reason):
    setup = vision("llava")
    make_adapter(setup.whole, tmp_path, **TOWER_ONLY, **settings)
    edit_tensors(tmp_path, lambda tensors: {k: change(k, t) for k, t in tensors.items()})
    with pytest.raises(AdapterError, match=reason):
        ask(setup.shared_engine(), CHAT, request(tmp_path))


def processor_warnings(llm, folder, caplog):
    caplog.clear()
    assert llm.llm_engine.add_lora(request(folder))
    return [message for message in caplog.messages if "the processor in" in message]


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl"])
def test_a_processor_is_warned_of_only_if_it_differs(vision, tmp_path, caplog, family):
    setup = vision(family)
    llm = setup.shared_engine()
    folder = shutil.copytree(setup.loras[0].lora_path, tmp_path / "a")
    assert not processor_warnings(llm, folder, caplog)
    processor = copy.deepcopy(setup.processor)
    processor.save_pretrained(folder)
    assert not processor_warnings(llm, folder, caplog)
    processor.image_processor.image_mean = [0.25] * 3
    processor.save_pretrained(folder)
    fsspec.filesystem("memory").put(str(folder), f"/{family}", recursive=True)
    for path in (folder, f"memory://{family}"):
        (warning,) = processor_warnings(llm, path, caplog)
        assert "differs from the model's in image_mean: " in warning
    assert not processor_warnings(
        setup.engine(mm_processor_kwargs={"image_mean": (0.25,) * 3}), folder, caplog
    )


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("preprocessor_config.json", {"resample": 0, "device": "cuda"}, "model's in resample: "),
        ("processor_config.json", {"patch_size": 3}, "model's in patch_size: "),
        ("preprocessor_config.json", {"size": {"radius": 3}}, "fails, and is not used"),
        ("processor_config.json", [], "must hold a JSON object"),
    ],
)
def test_a_processors_files_never_refuse_an_adapter(
    vision, tmp_path, caplog, name, fields, expected
):
    setup = vision("llava")
    folder = shutil.copytree(setup.loras[0].lora_path, tmp_path / "a")
    (folder / name).write_text(json.dumps(fields))
    (warning,) = processor_warnings(setup.shared_engine(), folder, caplog)
    assert expected in warning


def verify(setup, adapter, *flags):
    engine = ["--no-compile", "--device", "cpu", "--max-model-len", "1024"]
    main(["verify", str(setup.model), str(adapter), *engine, *map(str, flags)])


@pytest.fixture
def image_file(tmp_path):
    photo(9).save(path := tmp_path / "photo.jpg")
    return path


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("the tower alone", []),
        ("a saved connector", []),
        ("a saved merger", ["--dtype", "bfloat16"]),
        ("dora", ["--quantization", "fp8"]),
    ],
)
def test_verify_takes_an_image(vision, tmp_path, image_file, capsys, name, flags):
    family, settings = ADAPTERS[name]
    setup = vision(family)
    verify(
        setup, make_adapter(setup.whole, tmp_path / "a", **settings), "--image", image_file, *flags
    )
    output = capsys.readouterr().out
    assert re.search(r"lora_A\.weight -> LoRA on model\.vis\S+, for images", output)
    assert "OK: the adapter is applied" in output
    assert "NOT COMPARED" not in output


def test_verify_takes_added_tokens_on_a_quantised_base(vision, tmp_path, image_file, capsys):
    setup = vision("llava")
    tables = {"vocab": VOCAB + 5, "target_modules": ["embed_tokens", "lm_head"]}
    adapter = make_adapter(setup.whole, tmp_path / "a", **tables)
    verify(setup, adapter, "--image", image_file, "--quantization", "fp8")
    assert "OK: the adapter is applied" in capsys.readouterr().out


def test_verify_finds_a_tower_that_is_not_adapted(
    vision, tmp_path, image_file, capsys, monkeypatch
):
    setup = vision("llava")
    monkeypatch.setattr("compiled_lora.adapters.adapter.Mix.for_tower", lambda mix: type(mix)())
    with pytest.raises(SystemExit, match="1"):
        verify(setup, setup.loras[0].lora_path, "--image", image_file)
    assert "MISMATCH" in capsys.readouterr().out


def test_verify_says_that_text_does_not_reach_the_tower(vision, capsys):
    setup = vision("qwen3_vl")
    verify(setup, setup.loras[0].lora_path)
    assert re.search("NOT COMPARED.*--image.*OK", capsys.readouterr().out, re.S)


def test_verify_classifies_an_image(vision, tmp_path, image_file, capsys):
    setup = vision("gemma3")
    make_task_adapter(setup.model, tmp_path / "a", "SEQ_CLS", target_modules=["q_proj"])
    verify(setup, tmp_path / "a", "--image", image_file)
    assert "OK: the adapter is applied" in capsys.readouterr().out
