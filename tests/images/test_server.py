"""Images over each chat protocol, through the real clients and a real server."""

import base64
import json

import anthropic
import numpy as np
import openai
import pytest
import torch
from PIL import Image

from compiled_lora import SamplingParams
from compiled_lora.cli import main
from tests.images.test_files import PHOTO, hosting, png_header
from tests.images.vision import ask, assistant, data_url, photo, saved, user
from tests.server.conftest import KEY, serving

GREEDY = {"model": "a", "temperature": 0}
FIRST, SECOND = saved(photo(1)), saved(photo(2), "WEBP", lossless=True)
CHAT = [user(photo(1), "What is it?"), assistant("A blur."), user("And this?", photo(2))]


@pytest.fixture(scope="module")
def site():
    with hosting() as server:
        yield server


@pytest.fixture(scope="module")
def setup(vision):
    return vision("qwen3_vl")


@pytest.fixture(scope="module")
def server(setup, site):
    flags = ["--lora-modules", f"a={setup.loras[0].lora_path}", "--max-model-len", 1024]
    flags += ["--allowed-media-domains", site.host, "--limit-mm-per-prompt", '{"image": 3}']
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        with serving(setup.model, *flags) as server:
            yield server


@pytest.fixture(scope="module")
def expected(setup):
    """Python's answer to CHAT."""
    params = SamplingParams(temperature=0, max_tokens=8)
    (output,) = ask(setup.shared_engine(), CHAT, setup.loras[0], params)
    return len(output.prompt_token_ids), output.outputs[0].text


def text(words, kind="text"):
    return {"type": kind, "text": words}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def turns(first, second, kind="text"):
    return [
        {"role": "user", "content": [first, text("What is it?", kind)]},
        {"role": "assistant", "content": "A blur."},
        {"role": "user", "content": [text("And this?", kind), second]},
    ]


def assert_has_pefts_numbers(client, oracle, lora, messages, chat):
    reply = client.chat.completions.create(
        messages=messages,
        max_tokens=6,
        logprobs=True,
        extra_body={"return_token_ids": True},
        **GREEDY,
    )
    (choice,) = reply.choices
    assert reply.prompt_token_ids == oracle.inputs(chat)["input_ids"][0].tolist()
    table = oracle.table(chat, choice.token_ids[:-1], lora)[-len(choice.token_ids) :]
    actual = torch.tensor([entry.logprob for entry in choice.logprobs.content])
    torch.testing.assert_close(
        actual, table[range(len(table)), choice.token_ids], atol=2e-3, rtol=0
    )


def test_chat_completions(server, setup):
    messages = turns(image_url(data_url(FIRST)), image_url(data_url(SECOND, "webp")))
    assert_has_pefts_numbers(server.client, setup.oracle, setup.loras[0], messages, CHAT)
    counted = server.http.post("/tokenize", json={"model": "a", "messages": messages}).json()
    assert counted["count"] == setup.oracle.inputs(CHAT)["input_ids"].shape[1]
    assert server.metrics()["images_encoded_total"] >= 2


def test_responses(server, expected):
    images = (
        {"type": "input_image", "image_url": data_url(d), "detail": "auto"} for d in (FIRST, SECOND)
    )
    reply = server.client.responses.create(
        input=turns(*images, "input_text"), max_output_tokens=8, **GREEDY
    )
    assert (reply.usage.input_tokens, reply.output_text) == expected


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def test_anthropics_messages(server, expected):
    client = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)
    messages = turns(block(FIRST), block(SECOND))
    reply = client.messages.create(model="a", messages=messages, max_tokens=8, extra_body=GREEDY)
    usage = reply.usage
    assert (usage.input_tokens + usage.cache_read_input_tokens, reply.content[0].text) == expected
    assert client.messages.count_tokens(model="a", messages=messages).input_tokens == expected[0]


def test_a_tools_screenshot(server):
    def count(*content):
        result = {"type": "tool_result", "tool_use_id": "1", "content": list(content)}
        body = {"messages": [{"role": "user", "content": [block(SECOND), result]}]}
        return server.post("messages/count_tokens", **body).json()["input_tokens"]

    assert count(text("Done."), block(FIRST)) == count(text("Done.")) + 30


def test_a_url_is_fetched_only_from_an_allowed_host(server, setup, site):
    messages = [{"role": "user", "content": [image_url(f"http://{site.host}/photo")]}]
    assert_has_pefts_numbers(server.client, setup.oracle, setup.loras[0], messages, [user(PHOTO)])
    with hosting() as other:
        url = f"http://{site.host}/to/http://{other.host}/photo"
        with pytest.raises(openai.BadRequestError, match="--allowed-media-domains"):
            server.client.chat.completions.create(
                model="a", messages=[{"role": "user", "content": [image_url(url)]}]
            )
    assert not other.paths


def noisy_photo():
    pixels = np.random.default_rng(0).integers(256, size=(1500, 2000, 3), dtype=np.uint8)
    return data_url(saved(Image.fromarray(pixels), compress_level=0))


def test_a_photo_may_be_larger_than_the_rest_of_a_body(server):
    def status(*content):
        messages = [{"role": "user", "content": list(content)}]
        return server.post("chat/completions", messages=messages, max_tokens=1).status_code

    large = image_url(noisy_photo())
    assert status(large) == 200
    assert status(large, text("a" * 2**23)) == 413
    assert status(large, large, large) == 413


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([image_url(data_url(FIRST[:999]))], "cannot use image 1: it is damaged"),
        ([image_url(data_url(png_header(9000, 9000)))], "limit of 67,108,864 pixels"),
        ([image_url(data_url(FIRST))] * 4, "a prompt may have 3 images"),
        ([image_url(data_url(FIRST)), text("<image_token>")], "2 times"),
        ([image_url("file:///photo.png")], "local files are never read"),
        ([image_url(5)], "it must be a PIL image"),
        ([{"type": "image_url"}], "an image part must hold one image"),
        ([{"type": "image_url", "image_url": {"url": "a", "size": 1}}], "field 'size'"),
        ([{"type": "input_audio", "input_audio": {}}], "'input_audio' is not supported"),
        ([{"type": "video_url", "video_url": {}}], "'video_url' is not supported"),
    ],
)
def test_a_bad_part_gets_a_400_and_harms_nothing(server, parts, message):
    response = server.post("chat/completions", messages=[{"role": "user", "content": parts}])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages")
    assert message in response.json()["error"]["message"]
    assert server.post("completions", prompt="a", max_tokens=1).status_code == 200


def test_truncation_may_not_cut_an_image(server):
    messages = [{"role": "user", "content": [text("x" * 50), image_url(data_url(FIRST))]}]
    kept, cut = (
        server.post("chat/completions", messages=messages, max_tokens=1, truncate_prompt_tokens=n)
        for n in (50, 20)
    )
    assert kept.json()["usage"]["prompt_tokens"] == 50
    assert "truncation may not cut an image" in cut.json()["error"]["message"]


def test_a_batch_file(setup, expected, tmp_path):
    bodies = [
        {"messages": turns(*(image_url(data_url(d)) for d in (FIRST, SECOND)))},
        {"messages": [{"role": "user", "content": [image_url(data_url(FIRST[:999]))]}]},
        {"messages": [{"role": "user", "content": [image_url(noisy_photo())]}]},
    ]
    lines = (
        {
            "custom_id": str(i),
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": body | GREEDY | {"max_tokens": 8},
        }
        for i, body in enumerate(bodies)
    )
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--model", setup.model]
    flags += ["--lora-modules", f"a={setup.loras[0].lora_path}", "--no-compile", "--device", "cpu"]
    main(["run-batch", *map(str, flags), "--max-model-len", "1024"])
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    responses = [row["response"] for row in sorted(rows, key=lambda row: row["custom_id"])]
    assert [each["status_code"] for each in responses] == [200, 400, 200]
    assert responses[0]["body"]["choices"][0]["message"]["content"] == expected[1]


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{"size": {"longest_edge": 512}}, pytest.param({}, marks=pytest.mark.slow)],
    ids=["one tile", "its own size"],
)
def test_the_real_smolvlm(smol_vlm, options):
    lora, oracle = smol_vlm.lora, smol_vlm.oracle(**options)
    flags = ["--lora-modules", f"a={lora.lora_path}", "--mm-processor-kwargs", json.dumps(options)]
    messages = [{"role": "user", "content": [image_url(data_url(FIRST)), text("What is it?")]}]
    with serving(smol_vlm.model, *flags, "--kv-cache-memory-bytes", 2**27) as server:
        assert_has_pefts_numbers(server.client, oracle, lora, messages, CHAT[:1])
