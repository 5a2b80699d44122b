"""What is shared between requests with images, what a step may do, and what is refused."""

import asyncio
import copy
import json
import shutil
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from compiled_lora import LLM, AsyncLLM, ConfigError, RequestError, SamplingParams
from compiled_lora.api.config import EngineConfig
from compiled_lora.cli import main
from compiled_lora.engine.executors import cache_ingredients
from compiled_lora.images.decoding import OpenImage
from compiled_lora.model.hf import checkpoint
from compiled_lora.model.hf.processor import ImageProcessor
from compiled_lora.model.hf.tower import Tower
from compiled_lora.runner.images import ImageEncoder
from compiled_lora.runner.models import ServedModel
from tests.images.vision import (
    CHATS,
    SETTINGS,
    VisionOracle,
    ask,
    data_url,
    num_encoded,
    photo,
    saved,
    unscored,
    user,
)
from tests.models import ours, scored
from tests.tiny_tokenizers import TEMPLATE as ONLY_TEXT
from tests.watching import spying_on

LONG = "and then some words, " * 8


@pytest.fixture
def llava(vision):
    return vision("llava")


def with_image(image, text="<s><image_token> what?", **fields):
    return {"prompt": text, "multi_modal_data": {"image": image}, **fields}


def answer(llm, prompt, params=None):
    (output,) = llm.generate(prompt, params or unscored(), use_tqdm=False)
    return output


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_5"])
def test_two_images_never_share_pages(vision, family):
    setup = vision(family)
    llm = setup.engine()
    other = photo(1)
    other.putpixel((199, 149), (1, 2, 3))
    chats = [[user("x" * 70, image, LONG)] for image in (photo(1), photo(2), other)]
    for chat in chats:
        (output,) = ask(llm, chat, params=unscored())
        setup.oracle.assert_sees(chat, output)
        assert output.num_cached_tokens <= 64  # the text before it
    assert num_encoded(llm) == 3


def test_the_same_image_is_processed_and_encoded_once(llava):
    llm = llava.engine()
    file = saved(photo(1))
    chats = [[user(file, LONG)], [user("Another start. ", file)], [user(file, file)]]
    with spying_on(ImageProcessor, "process") as processed:
        ask(llm, chats, llava.loras[0], unscored())
        (again,) = ask(llm, chats[0], llava.loras[0], unscored())
    assert again.num_cached_tokens == len(again.prompt_token_ids) // 64 * 64
    assert (processed.call_count, num_encoded(llm)) == (1, 1)
    llava.oracle.assert_sees([user(photo(1), LONG)], again)


def test_a_cache_salt_keeps_an_images_work_apart(llava):
    llm = llava.engine()
    for salt in ("one", "two", "one"):
        answer(llm, with_image(photo(1), cache_salt=salt))
    assert num_encoded(llm) == 2


def test_a_step_keeps_to_the_towers_budget_and_the_room_for_features(llava, monkeypatch):
    monkeypatch.setattr("compiled_lora.scheduler.limits._MAX_ENCODED_ROWS", 80)
    llm = llava.engine(max_num_batched_tokens=200)
    chats = [[user(*(photo(3 * i + j) for j in range(3)))] for i in range(6)]
    with spying_on(ImageEncoder, "fill") as fills:
        outputs = ask(llm, chats)
    steps = [call.args[1] for call in fills.call_args_list]
    assert max(len(step.encodings) for step in steps) == 80 // 36
    assert max(len(step.kept) for step in steps) == 400 // 36
    assert len(fills.call_args.args[0]._features) == 400 // 36  # noqa: SLF001
    assert num_encoded(llm) == 18
    for chat, output in zip(chats, outputs, strict=True):
        llava.oracle.assert_sees(chat, output)


def test_an_image_beyond_both_runs_alone_and_is_encoded_once(llava):
    llm = llava.engine(max_num_batched_tokens=10, max_num_seqs=4)
    for chat, output in zip(CHATS, ask(llm, CHATS), strict=True):
        llava.oracle.assert_sees(chat, output)
    assert num_encoded(llm) == 5  # the one that two chats have has made way between them


def test_a_fault_in_the_tower_ends_only_its_request(llava, monkeypatch):
    def encode(tower, image, encode=Tower.encode):
        if not image.inputs["pixel_values"].std((2, 3)).any():
            raise RuntimeError("a fault")
        return encode(tower, image)

    llm = llava.engine()
    monkeypatch.setattr(Tower, "encode", encode)
    blank = [user(np.zeros((9, 9, 3), np.uint8))]
    first, failed, last = ask(llm, [CHATS[1], blank, CHATS[2]], llava.loras[0])
    assert failed.outputs[0].finish_reason == "error"
    llava.oracle.assert_sees(CHATS[1], first)
    llava.oracle.assert_sees(CHATS[2], last)
    llava.oracle.assert_sees(CHATS[2], *ask(llm, CHATS[2]))  # no adapter has stayed on the tower


def test_a_fault_in_the_text_model_leaves_the_tower_sound(llava):
    llm = llava.engine()
    layer = llm.llm_engine.core.executor.runner.decoder.layers[0]

    def fail_once(*_):
        hook.remove()
        raise RuntimeError("a fault")

    hook = layer.register_forward_hook(fail_once)
    llava.oracle.assert_sees(CHATS[1], *ask(llm, CHATS[1]))
    assert num_encoded(llm) > 2


def test_images_are_encoded_again_after_a_sleep(llava):
    llm = llava.engine(enable_sleep_mode=True)
    for _ in range(2):
        llava.oracle.assert_sees(CHATS[2], *ask(llm, CHATS[2], llava.loras[0]))
        llm.sleep()
        llm.wake_up()
    assert num_encoded(llm) == 2


def test_steps_go_on_while_an_image_is_decoded(llava, monkeypatch):
    is_text_done = threading.Event()

    def decode(image, decode=OpenImage.decode):
        assert is_text_done.wait(30)
        return decode(image)

    async def last(engine, prompt, name):
        return [output async for output in engine.generate(prompt, unscored(), name)][-1]

    async def run():
        async with AsyncLLM(llava.model, **SETTINGS) as engine:
            monkeypatch.setattr(OpenImage, "decode", decode)
            seeing = asyncio.create_task(last(engine, with_image(photo(1)), "image"))
            await last(engine, "text", "text")
            assert not seeing.done()
            is_text_done.set()
            return await seeing

    assert len(asyncio.run(run()).outputs[0].token_ids) == 4


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_every_form_of_a_prompt_gives_the_same(vision, family):
    setup = vision(family)
    llm = setup.shared_engine()
    images = [photo(1), photo(2)]
    text = f"a {setup.processor.image_token} b {setup.processor.image_token} c"
    expanded = setup.processor(images=[images], text=[text])["input_ids"][0]
    expected = answer(llm, with_image(images, text), scored())
    assert (expected.prompt, expected.prompt_token_ids) == (text, list(expanded))
    for prompt in (
        with_image(list(map(np.asarray, images)), text),
        with_image(list(map(saved, images)), text),
        with_image(images, None, prompt_token_ids=expanded),
        with_image(images, None, prompt_token_ids=setup.processor.tokenizer.encode(text)),
    ):
        torch.testing.assert_close(ours(answer(llm, prompt, scored())), ours(expected))


def test_every_spelling_of_a_part_gives_the_same(llava):
    url = data_url(saved(photo(1)))
    parts = [
        {"type": "image_pil", "image_pil": photo(1), "uuid": "any"},
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "image_url", "image_url": url},
        {"type": "image", "url": url},
    ]
    chats = [[{"role": "user", "content": [part]}] for part in parts]
    others = [[{"role": "user", "content": each}] for each in (parts[0], np.array(parts[2:3]))]
    for output in ask(llava.shared_engine(), [*chats, *others]):
        llava.oracle.assert_sees([user(photo(1))], output)


def test_a_template_that_takes_only_text_is_given_the_placeholder(llava):
    chat = [user("Look:", photo(1))]
    (output,) = llava.shared_engine().chat(chat, chat_template=ONLY_TEXT, use_tqdm=False)
    assert output.prompt == "<user>Look:\n<image_token><assistant>"
    with pytest.raises(RequestError, match="2 times"):  # and not a prompt with the parts' repr
        llava.shared_engine().chat([user("<image_token>", photo(1))], chat_template=ONLY_TEXT)


def test_the_processors_template_is_the_one_for_images(llava, tmp_path):
    folder = shutil.copytree(llava.model, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": llava.processor.chat_template})
    )
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": "{{ 1 }}"})
    )
    llava.oracle.assert_sees(CHATS[0], *ask(LLM(folder, **SETTINGS), CHATS[0]))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (with_image(photo(1), "no placeholder"), "has '<image_token>' 0 times, and needs it once"),
        (with_image(photo(1), "<image_token>" * 2), "has '<image_token>' 2 times"),
        (with_image(photo(1), None, prompt_token_ids=[5]), "has '<image_token>' 0 times"),
        (with_image([photo(1)] * 65), r"may have 64 images \(limit_mm_per_prompt\), not 65"),
        (
            with_image([photo(1)] * 29, "<image_token>" * 29),
            "image 29: .* take 1044 tokens, and max_model_len is 1024",
        ),
        (
            with_image([photo(1), b"?"], "<image_token>" * 2),
            "cannot use image 2: it is damaged, or is none of JPEG",
        ),
        (with_image(torch.zeros(3, 9, 9)), "it must be a PIL image"),
        (with_image("/etc/hostname"), "local files are never read"),
        ({"prompt": "a", "multi_modal_data": {"audio": [0.0]}}, "has 'audio', and only 'image'"),
        ({"prompt": "a", "multi_modal_data": {"video": [0]}}, "has 'video', and only 'image'"),
        ({"prompt": "a", "multi_modal_data": [photo(1)]}, "multi_modal_data must be"),
    ],
)
def test_a_bad_prompt_is_refused(llava, prompt, message):
    with pytest.raises(RequestError, match=message):
        answer(llava.shared_engine(), prompt)


def test_no_image_is_decoded_unless_all_are_within_the_limits(llava, monkeypatch):
    monkeypatch.setattr("compiled_lora.engine.images.MAX_PROMPT_PIXELS", 50_000)
    with spying_on(OpenImage, "decode") as decodes, pytest.raises(RequestError, match="50,000"):
        answer(llava.shared_engine(), with_image([saved(photo(11))] * 2, "<image_token>" * 2))
    assert not decodes.called


def test_a_two_way_image_must_fit_one_step(vision):
    llm = vision("gemma3").engine(max_num_batched_tokens=35)
    with pytest.raises(
        RequestError, match="36 tokens in one step, and max_num_batched_tokens is 35"
    ):
        ask(llm, CHATS[2])


@pytest.mark.parametrize(
    "settings", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}]
)
def test_the_tower_can_be_left_out(llava, caplog, settings):
    with spying_on(Tower, "__init__") as towers:
        llm = llava.engine(**settings)
    assert not towers.called
    assert "images will be refused" not in caplog.text
    with pytest.raises(RequestError, match=r"takes no images: language_model_only or limit_mm"):
        ask(llm, CHATS[2])
    llava.oracle.assert_matches(*ask(llm, [user("Only text.")], llava.loras[0]))
    assert "parts of the model that no request passes through" in caplog.text


def test_a_checkpoint_without_its_towers_weights_serves_text(llava, tmp_path):
    folder = shutil.copytree(llava.model, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    kept = {key: tensor.clone() for key, tensor in tensors.items() if "projector" not in key}
    save_file(kept, folder / "model.safetensors")
    llm = LLM(folder, **SETTINGS)
    llava.oracle.assert_matches(*ask(llm, [user("Only text.")]))
    with pytest.raises(RequestError, match=r"its tower cannot be loaded: it lacks 4 .*projector"):
        ask(llm, CHATS[2])


def test_the_checkpoint_is_opened_once(llava):
    with mock.patch.object(checkpoint, "load_state_dict", wraps=checkpoint.load_state_dict) as load:
        llm = llava.engine()
    assert llm.llm_engine.core.executor.targets.tower is not None
    assert load.call_count == 1


def test_a_tower_that_was_quantised_is_dequantised(llava, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    options = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = transformers.AutoModelForMultimodalLM.from_pretrained(
        llava.model, quantization_config=options, dtype=torch.float32, device_map="cpu"
    )
    quantized.save_pretrained(tmp_path)
    llava.processor.save_pretrained(tmp_path)
    whole = copy.deepcopy(llava.whole)
    packed = {n: p for n, p in quantized.named_parameters() if isinstance(p, bnb.nn.Params4bit)}
    assert any("vision_tower" in name for name in packed)
    for name, weight in packed.items():
        whole.get_parameter(name).data = bnb.functional.dequantize_4bit(weight, weight.quant_state)
    (output,) = ask(LLM(tmp_path, **SETTINGS), CHATS[0], llava.loras[0])
    VisionOracle(whole, llava.processor).assert_sees(CHATS[0], output)


def test_a_tower_for_sound_is_not_loaded(vision):
    names = vision("gemma4").shared_engine().llm_engine.core.executor.targets.tower.tensors
    assert {name.split(".")[1] for name in names} == {"vision_tower", "embed_vision"}


def test_only_whether_there_is_a_tower_is_in_the_cache_key(llava):
    def ingredients(**settings):
        return cache_ingredients(EngineConfig(model=str(llava.model), device="cpu", **settings))

    with spying_on(ServedModel, "create_decoder") as created:
        llava.engine()
    started = created.call_args.args[0].cache_ingredients(torch.device("cpu"))
    others = {"mm_processor_kwargs": {"do_normalize": False}, "limit_mm_per_prompt": {"image": 1}}
    assert [started] == ingredients() == ingredients(**others)
    assert (
        ingredients(language_model_only=True) == [started | {"vision tower": "none"}] != [started]
    )


def test_a_missing_library_is_named(llava):
    with mock.patch.dict("sys.modules", torchvision=None):
        llm = llava.engine()
    with pytest.raises(RequestError, match=r"torchvision is missing: .* 'compiled-lora\[images"):
        ask(llm, CHATS[2])


def test_a_text_model_refuses_images(llama):
    with pytest.raises(RequestError, match="takes no images: it has no vision tower"):
        answer(llama.engine(), with_image(photo(1), None, prompt_token_ids=[5]))


def test_the_processors_options_apply(vision):
    setup = vision("qwen2_5_vl")
    llm = setup.engine(mm_processor_kwargs={"max_pixels": 84 * 84, "fps": 1})
    (output,) = ask(llm, [user(photo(1, 200, 200))])
    assert output.prompt_token_ids.count(setup.processor.image_token_id) == 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mm_processor_kwargs": {"sizes": 1}}, "has 'sizes', which LlavaProcessor does not take"),
        ({"mm_processor_kwargs": {"size": "big"}}, "LlavaProcessor refuses mm_processor_kwargs"),
        ({"limit_mm_per_prompt": {"image": -1}}, "must be at least 0"),
        ({"limit_mm_per_prompt": {"images": 1}}, "has 'images', and not image, audio or video"),
        ({"allowed_media_domains": "example.com"}, "must be a list of hosts"),
        ({"allowed_media_domains": ["https://example.com"]}, "takes hosts, such as"),
    ],
)
def test_a_bad_setting_is_refused(llava, settings, message):
    with pytest.raises(ConfigError, match=message):
        llava.engine(**settings)


def test_generate_takes_images(llava, tmp_path, capsys):
    photo(1).save(tmp_path / "1.png")
    photo(2).save(tmp_path / "2.png")
    flags = ["--image", tmp_path / "1.png", "--image", tmp_path / "2.png", "--prompt", "Well?"]
    flags += ["--lora-modules", f"a={llava.loras[0].lora_path}", "--json", "--max-tokens", 8]
    flags += ["--no-compile", "--device", "cpu", "--max-model-len", 1024]
    main(["generate", str(llava.model), *map(str, flags)])
    params = SamplingParams(temperature=0, max_tokens=8)
    chats = [[user(photo(1), photo(2), "Well?")]] * 2
    expected = ask(llava.shared_engine(), chats, [None, llava.loras[0]], params)
    printed = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    assert printed == [output.outputs[0].text for output in expected]


def test_generate_names_a_file_that_it_cannot_read(llava, tmp_path):
    with pytest.raises(SystemExit, match=r"No such file.*no\.png"):
        main(["generate", str(llava.model), "--prompt", "a", "--image", str(tmp_path / "no.png")])
