"""Streamed text against the tokenizer's own decoding of all the tokens at once."""

import itertools
import random
import time

import pytest
import tokenizers
import transformers
from tokenizers import decoders

from compiled_lora.engine.detokenizer import Detokenizer, last_shown_token
from compiled_lora.engine.stop_strings import StopStrings
from compiled_lora.engine.token_text import token_texts
from tests.models import downloaded
from tests.tiny_tokenizers import byte_level, pieces, save_slow_pieces

TEXT = " naïve 🦜 語\n\n end \ufffd ü"


def of_words(names, decoder):
    vocabulary = {name: index for index, name in enumerate(["<unk>", "<s>", *names.split()])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    load = transformers.AutoTokenizer.from_pretrained
    return {
        "real": load(downloaded()),
        "byte-level": byte_level(),
        "pieces": pieces(),
        "slow": load(save_slow_pieces(tmp_path_factory.mktemp("slow"))),
        "metaspace": of_words("▁ ▁▁ ▁a b ▁c▁d", decoders.Metaspace()),
        "word pieces": of_words("a ##b . n't", decoders.WordPiece(cleanup=False)),
        "word ends": of_words("a a</w> b</w>", decoders.BPEDecoder()),
        "no decoder": of_words("a b <0x41>", None),
    }


def stream(tokenizer, token_ids, prompt=(), skip_special=True, stops=()):
    """The text after each token, the stop string if one is met, and the finished detokeniser."""
    texts = token_texts(tokenizer)
    previous = last_shown_token(texts, prompt, skip_special=skip_special)
    detokenizer = Detokenizer(
        texts, skip_special=skip_special, stops=stops, previous_token_id=previous
    )
    shown = []
    stop = None
    for token_id in token_ids:
        stop = detokenizer.add(token_id)
        shown.append(detokenizer.text())
        if stop:
            break
    detokenizer.finish()
    assert all(detokenizer.text().startswith(part) for part in shown)
    return shown, stop, detokenizer


def random_tokens(tokenizer, rng):
    """Whole and cut characters, special tokens, ids that the tokenizer lacks, and any others."""
    spelt = tokenizer.encode(TEXT, add_special_tokens=False)
    odd = [*tokenizer.all_special_ids, len(tokenizer) + 1]
    token_ids = []
    for _ in range(rng.randrange(9)):
        start = rng.randrange(len(spelt))
        any_token = rng.randrange(min(len(tokenizer), rng.choice([300, 10**6])))
        options = [spelt[start : start + rng.randrange(9)], [any_token], [rng.choice(odd)]]
        token_ids += rng.choice(options)
    return token_ids


KINDS = ["real", "byte-level", "pieces", "slow"]


@pytest.mark.parametrize("kind", [*KINDS, "metaspace", "word pieces", "word ends", "no decoder"])
def test_any_tokens_give_the_tokenizers_own_text(kinds, kind):
    tokenizer, rng = kinds[kind], random.Random(0)
    for _ in range(2000):
        token_ids, skip = random_tokens(tokenizer, rng), rng.random() < 0.5
        *_, detokenizer = stream(tokenizer, token_ids, skip_special=skip)
        text, offsets = detokenizer.text(), detokenizer.offsets
        assert text == tokenizer.decode(token_ids, skip_special_tokens=skip), token_ids
        assert len(offsets) == len(token_ids)
        assert [*offsets, len(text)] == sorted([*offsets, len(text)])


@pytest.mark.parametrize("kind", KINDS)
def test_any_stop_ends_the_text_where_the_tokenizers_own_first_has_it(kinds, kind):
    tokenizer, rng = kinds[kind], random.Random(1)
    num_stopped = 0
    for _ in range(1500):
        token_ids = random_tokens(tokenizer, rng)
        stops = rng.sample(["\n", "\n\n e", "ve 🦜", "語", " ü", "e", "nd x", "ïv"], 2)
        _, stop, detokenizer = stream(tokenizer, token_ids, stops=stops)
        for count in range(len(token_ids) + 1):
            text = tokenizer.decode(token_ids[:count], skip_special_tokens=True)
            if found := [(text.index(each), each) for each in stops if each in text]:
                break
        end, expected = min(found, default=(None, None))
        assert (detokenizer.text(), stop) == (text[:end], expected), (token_ids, stops)
        num_stopped += bool(stop)
    assert num_stopped > 200


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prompt", ["Say:", "🦜🦜🦜", "a 🦜🦜🦜b", "x</s>"])
def test_an_answer_goes_on_from_its_prompt(kinds, kind, prompt):
    tokenizer = kinds[kind]
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False)
    before = tokenizer.encode("so", add_special_tokens=False)
    answer = tokenizer.encode("so" + TEXT, add_special_tokens=False)[len(before) :]
    for context in (prompt_ids, prompt_ids[:-1]):
        assert stream(tokenizer, answer, context)[2].text() == TEXT


def test_a_run_of_bytes_that_is_no_character():
    tokenizer = pieces()
    token_ids = tokenizer.convert_tokens_to_ids(["<0x0A>", "<0xE2>", "a"])
    shown, _, detokenizer = stream(tokenizer, token_ids)
    assert (shown, detokenizer.offsets) == (["", "", "\ufffd\ufffda"], [0, 1, 2])


@pytest.mark.parametrize(
    ("stop", "text", "is_met"),
    [
        ("<|end|>", "a.", True),
        (".<|end|>", "a", True),
        ("<|end|>b", "a.", True),
        ("<|end|>c", "a.b", False),
        (".b", "a", True),
        ("end", "a.b", False),
    ],
)
def test_a_stop_string_may_have_a_special_token(stop, text, is_met):
    tokenizer = pieces()
    token_ids = tokenizer.convert_tokens_to_ids(["▁a", ".", "<|end|>", "b"])
    _, met, detokenizer = stream(tokenizer, token_ids, stops=[stop])
    assert (detokenizer.text(), met) == (text, stop if is_met else None)


def test_only_what_may_become_a_stop_string_is_held_back():
    tokenizer = byte_level()
    shown, *_ = stream(tokenizer, tokenizer.encode("axxb"), stops=["x" * 200])
    assert shown == ["a", "a", "a", "axxb"]


def test_a_stop_that_comes_too_early_is_passed_over():
    tokenizer = byte_level()
    detokenizer = Detokenizer(token_texts(tokenizer), skip_special=True, stops=["aa"])
    stops = [detokenizer.add(t, may_stop=i > 1) for i, t in enumerate(tokenizer.encode("aabaa"))]
    assert (stops, detokenizer.text()) == ([None] * 4 + ["aa"], "aab")


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (pieces, ["</s>"]),
        (pieces, ["<0xE2>"]),
        (pieces, ["<0xC3>", "<0xBC>"]),
        (pieces, ["a"]),
        (byte_level, ["â"]),
        (byte_level, ["<pad>", "â"]),
    ],
)
@pytest.mark.usefixtures("frozen_heap")
def test_the_cost_is_linear(make, names):
    tokenizer = make()

    def seconds(count):
        detokenizer = Detokenizer(token_texts(tokenizer), skip_special=True, stops=["aab"])
        start = time.thread_time()
        sent = 0
        for token_id in itertools.islice(itertools.cycle(token_ids), count):
            detokenizer.add(token_id)
            sent += len(detokenizer.text(sent))
        return time.thread_time() - start

    token_ids = tokenizer.convert_tokens_to_ids(names)
    assert seconds(40_000) < 20 * 3 * seconds(2000)


@pytest.mark.usefixtures("frozen_heap")
def test_text_that_one_stop_holds_back_costs_the_others_nothing():
    def seconds(stops):
        watcher, start = StopStrings(stops), time.thread_time()
        for offset in range(0, 8000, 8):
            assert watcher.feed("-" * 8, range(offset, offset + 8)) is None
        assert watcher.held_from == 8000 - 4095
        return time.thread_time() - start

    holding = "-" * 4095 + "z"
    assert seconds([holding, *(f"-{index}" * 1000 for index in range(63))]) < 100 * seconds(
        [holding]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_bytes_of_tokens_spell_their_text(kinds, kind):
    texts = token_texts(kinds[kind])
    token_ids = kinds[kind].encode("so" + TEXT, add_special_tokens=False)
    assert b"".join(texts[token_id].data for token_id in token_ids).endswith(TEXT.encode())
