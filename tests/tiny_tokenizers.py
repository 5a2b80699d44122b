"""Small tokenizers of the kinds that models have, each with the tiny models' vocabulary size."""

import json
import random

import sentencepiece
import tokenizers
import transformers

from tests.models import VOCAB

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"


def byte_level():
    """GPT-2's kind, with single bytes only, so that characters span tokens."""
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    names += [f"w{index}" for index in range(VOCAB - len(names))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def pieces():
    """SentencePiece's kind with byte fallback, as Llama 2, Mistral, Phi-3 and Gemma have it."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["▁", *letters, *(f"▁{letter}" for letter in letters), *".,:<>é語"]
    merges = [("▁", letter) for letter in letters]
    vocab = {name: index for index, name in enumerate(names)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    assert len(tokenizer) == VOCAB
    return tokenizer


def save_slow_pieces(folder):
    """Only what a slow tokenizer saves: SentencePiece's own file, and its settings."""
    words = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog", "stir", "steps"]
    lines = [" ".join(random.Random(seed).choices(words, k=9)) for seed in range(50)]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
