"""Each family's images against PEFT on the whole model."""

import dataclasses
import json
import math
import shutil
from unittest import mock

import pytest
import torch
import transformers
from PIL import Image

from compiled_lora import LLM, RequestError
from compiled_lora.model.hf.tower import Tower
from compiled_lora.runner import memory
from tests.images.vision import (
    CHATS,
    FAMILIES,
    SETTINGS,
    ask,
    assistant,
    num_encoded,
    photo,
    unscored,
    user,
)
from tests.models import ours, scored
from tests.watching import spying_on, watching_builds
from tools import sweep


def assert_a_mixed_batch_matches(setup, llm):
    loras = [lora for lora in (*setup.loras, None) for _ in CHATS]
    *outputs, text = ask(llm, [*CHATS * 3, [user("Only text.")]], [*loras, setup.loras[0]])
    for chat, output in zip(CHATS * 3, outputs, strict=True):
        setup.oracle.assert_sees(chat, output)
    setup.oracle.assert_matches(text)


@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_in_one_batch_match_peft(vision, family):
    setup = vision(family)
    assert_a_mixed_batch_matches(setup, setup.shared_engine())


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_traced(vision, family, without_inductor):
    setup = vision(family)
    assert_a_mixed_batch_matches(setup, setup.engine(compile=True))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_compiled(vision, family):
    setup = vision(family)
    assert_a_mixed_batch_matches(setup, setup.engine(compile=True))


@pytest.mark.long
def test_a_warm_start_neither_probes_nor_compiles(vision):
    setup = vision("gemma3")
    setup.engine(compile=True, skip_tokenizer_init=True).close()  # as `warmup` starts it
    with spying_on(Tower, "run") as runs:
        llm = setup.engine(compile=True, limit_mm_per_prompt={"image": 2})
    assert (runs.call_count, llm.compile_stats.traces, llm.compile_stats.pieces_compiled) == (
        0,
        0,
        0,
    )
    with watching_builds() as builds:
        assert_a_mixed_batch_matches(setup, llm)
    assert not builds


def test_a_refusal_does_not_outlast_its_cause(vision, tmp_path, without_inductor):
    setup = vision("llava")
    folder = shutil.copytree(setup.model, tmp_path / "model")
    path = folder / "processor_config.json"
    settings = json.loads(path.read_text())
    settings["image_processor"]["image_mean"] = [math.nan] * 3
    path.write_text(json.dumps(settings))
    with pytest.raises(RequestError, match="a sample image's features are NaN"):
        ask(LLM(folder, **SETTINGS | {"compile": True}), CHATS[2])
    setup.oracle.assert_sees(CHATS[2], *ask(setup.engine(compile=True), CHATS[2]))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_after_preemption(vision, family):
    def room_for_five_pages(config, decoders, limits, kv_bytes):
        return 5 * len(limits.windows), 6 if decoders[0].has_state else 0

    setup = vision(family)
    with mock.patch.object(memory, "_divide_kv_cache", room_for_five_pages):
        llm = setup.engine(max_model_len=300, max_num_batched_tokens=71)
    chats = [CHATS[1], CHATS[2], [user("A", photo(5), "B")]]
    # transformers refuses an image's token that has no image.
    params = dataclasses.replace(scored(100), allowed_token_ids=range(259))
    for chat, output in zip(chats, ask(llm, chats, setup.loras[0], params), strict=True):
        setup.oracle.assert_sees(chat, output)
    assert llm.llm_engine.core.scheduler.num_preemptions > 0


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
@pytest.mark.parametrize("num_characters", [38, 125])
def test_a_cached_prefix_may_end_inside_an_image_or_after_it(vision, family, num_characters):
    setup = vision(family)
    llm = setup.shared_engine()
    first = [user("x" * num_characters, photo(6), "y" * 60 * (num_characters > 100))]
    later = [*first, assistant("No."), user(photo(7), "Now?")]
    for chat in (first, first, later):
        (output,) = ask(llm, chat, setup.loras[0], unscored())
        setup.oracle.assert_sees(chat, output)
    assert output.num_cached_tokens >= 64


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_with_drafts_and_several_answers(vision, family):
    setup = vision(family)
    drafts = {"method": "draft_model", "model": str(setup.model), "num_speculative_tokens": 3}
    drafts["adaptive"] = False
    llm = setup.engine(speculative_config=drafts, max_num_seqs=8)
    params = dataclasses.replace(unscored(12), n=2, temperature=0.01, seed=1)
    for chat, output in zip(CHATS, ask(llm, CHATS, setup.loras[0], params), strict=True):
        for answer in output.outputs:
            setup.oracle.assert_sees(chat, dataclasses.replace(output, outputs=[answer]))
    assert llm.llm_engine.core.acceptance["r4"].num_drafts


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_on_two_ranks(vision, family):
    setup = vision(family)
    with setup.engine(tensor_parallel_size=2) as llm:
        assert_a_mixed_batch_matches(setup, llm)


def test_an_embedding_of_an_image(vision):
    setup = vision("qwen3_vl")
    (output,) = setup.shared_engine().embed([CHATS[2]], normalize=False, use_tqdm=False)
    inputs = setup.processor.apply_chat_template(
        CHATS[2], tokenize=True, return_dict=True, return_tensors="pt"
    )
    expected = setup.whole.model(**inputs)[0][0, -1].detach()
    torch.testing.assert_close(torch.tensor(output.outputs.embedding), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("model_type", ["idefics3", "glm4v", "lfm2_vl", "qwen3_vl_moe"])
def test_the_sweep_finds_a_match(model_type):
    assert sweep.check_images(model_type).verdict == "matches"


@pytest.mark.parametrize(
    ("family", "owner", "method", "change", "reason"),
    [
        (
            "llava",
            "LlavaMultiModalProjector",
            "forward",
            lambda own, module, x: own(module, x) * len(x),
            "an image's features depend on text, or on other images",
        ),
        (
            "qwen3_vl",
            "Qwen3VLTextModel",
            "_deepstack_process",
            lambda own, module, x, mask, features: own(module, x, mask, 2 * features),
            "its text model takes more of an image than rows and positions",
        ),
        (
            "gemma3",
            None,
            "get_block_sequence_ids_for_mask",
            lambda own, types, **_: torch.zeros_like(types),
            "its attention is two-way beyond the rows of one image",
        ),
    ],
)
def test_a_model_that_takes_images_another_way_serves_only_text(
    vision, monkeypatch, caplog, family, owner, method, change, reason
):
    setup = vision(family)
    code = getattr(getattr(transformers.models, family), f"modeling_{family}")
    target = getattr(code, owner) if owner else code
    own = getattr(target, method)
    with monkeypatch.context() as patch:
        patch.setattr(target, method, lambda *args, **kwargs: change(own, *args, **kwargs))
        llm = setup.engine()
    assert f"images will be refused, and only text served: {reason}" in caplog.text
    with pytest.raises(RequestError, match=f"this model takes no images: {reason}"):
        ask(llm, CHATS)
    (output,) = ask(llm, [user("Only text.")], setup.loras[0])
    setup.oracle.assert_matches(output)


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{"size": {"longest_edge": 512}}, pytest.param({}, marks=pytest.mark.slow)],
    ids=["one tile", "its own size"],
)
def test_the_real_smolvlm(smol_vlm, options):
    chat = [user(Image.new("RGB", (640, 480), "red"), "What colour is this image?")]
    with LLM(smol_vlm.model, device="cpu", compile=not options, mm_processor_kwargs=options) as llm:
        plain, adapted = ask(llm, [chat] * 2, [None, smol_vlm.lora], scored(8))
        assert num_encoded(llm) == 2
    assert "red" in plain.outputs[0].text.lower()
    smol_vlm.oracle(**options).assert_sees(chat, adapted)
    assert (ours(plain)[:100] - ours(adapted)[:100]).abs().max() > 2e-2
