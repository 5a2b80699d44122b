from types import SimpleNamespace

import pytest
import tokenizers
import transformers

from compiled_lora import SamplingParams
from compiled_lora.engine.detokenizer import Detokenizer, token_bytes
from tests.models import REAL_MODEL


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


def stream(tokenizer, tokens, prompt="Say:", **params):
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(prompt), SamplingParams(**params))
    texts = []
    for token in tokens:
        stop = detokenizer.add(token, may_stop=True)
        texts.append(detokenizer.text)
        if stop:
            break
    detokenizer.finish()
    return [*texts, detokenizer.text]


@pytest.mark.parametrize("prompt", ["Say:", "🦜🦜🦜🦜🦜", "a 🦜🦜🦜b"])
def test_characters_of_several_tokens_arrive_whole(tokenizer, prompt):
    text = " naïve 🦜 語 end"
    texts = stream(tokenizer, tokenizer.encode(text), prompt)
    assert texts[-1] == text
    assert all(text.startswith(part) for part in texts)


def test_a_cut_character_is_not_lost(tokenizer):
    tokens = tokenizer.encode("ok 🦜")[:-1]
    assert stream(tokenizer, tokens)[-1] == tokenizer.decode(tokens)


def test_no_part_of_a_stop_string_is_ever_shown(tokenizer):
    texts = stream(tokenizer, tokenizer.encode("one two three four"), stop=["ree", "two thr"])
    assert texts[-1] == "one "
    assert all("one ".startswith(part) for part in texts)


def test_the_bytes_of_tokens_spell_their_text(tokenizer):
    text = " naïve 🦜 語 end"
    assert b"".join(token_bytes(tokenizer, t) for t in tokenizer.encode(text)) == text.encode()


def test_the_bytes_of_sentencepiece_tokens_keep_their_space():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"▁a": 0, "<0xC3>": 1, "<0xA9>": 2}, []))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    tokenizer = SimpleNamespace(backend_tokenizer=backend)
    assert b"".join(token_bytes(tokenizer, token) for token in range(3)) == " aé".encode()
