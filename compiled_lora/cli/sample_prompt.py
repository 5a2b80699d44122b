"""The prompt on which `verify` compares, in the forms that the engine and PEFT take."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapters.loader import LoadedAdapter
from ..adapters.store.packing import unpack
from ..api.request import Prompt
from ..engine.input_processor import InputProcessor
from ..images.processed import ProcessedImage
from ..model.hf.causal_lm import PreTrainedModel

_TEXT = "The quick brown fox jumps over the lazy dog. What is the capital of France, and why?"


class SamplePrompt(NamedTuple):
    """A text and perhaps an image, which follows its first token."""

    text_ids: list[int]
    image_file: bytes | None = None
    image: ProcessedImage | None = None

    @property
    def token_ids(self) -> list[int]:
        first, *rest = self.text_ids
        return [first, *(self.image.token_ids if self.image else ()), *rest]

    def for_engine(self, length: int | None = None) -> Prompt:
        images = {"image": self.image_file}
        return {"prompt_token_ids": self.token_ids[:length], "multi_modal_data": images}

    def for_reference(self, model: PreTrainedModel, vocab_size: int) -> dict[str, Tensor]:
        """Any token will do in the place of one that the model lacks."""
        inputs = dict(self.image.inputs) if self.image else {}
        by_token = [name for name in inputs if inputs[name].shape == inputs["input_ids"].shape]
        for name in by_token:  # masks, and tokens' types, of which text's is 0
            inputs[name] = F.pad(inputs[name], (1, len(self.text_ids) - 1), value="mask" in name)
        inputs["input_ids"] = torch.tensor([self.token_ids]).clamp(max=vocab_size - 1)
        return {
            name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
            for name, tensor in inputs.items()
        }


def sample_prompt(
    processor: InputProcessor, loaded: LoadedAdapter, text: str | None, image_file: bytes | None
) -> SamplePrompt:
    """The user's text or else ours, made to suit this adapter."""
    text_ids = _text_ids(processor, loaded, text)
    if image_file is None:
        return SamplePrompt(text_ids)
    (image,) = processor.prompts.images.for_count(1, "image").read([image_file], None, "image")
    return SamplePrompt(text_ids, image_file, image)


def _text_ids(processor: InputProcessor, loaded: LoadedAdapter, text: str | None) -> list[int]:
    """A prompt with the tokens without which some kinds of adapter would show no effect."""
    vocabulary = processor.vocabulary
    adapter = loaded.adapter
    if vocabulary.tokenizer is None and text is None:
        token_ids = [(7 + 37 * i) % vocabulary.size for i in range(24)]
    else:
        token_ids = processor.prompts.tokenize(text or _TEXT, vocabulary).token_ids
    first, *rest = (min(each, (adapter.vocab_size or vocabulary.size) - 1) for each in token_ids)
    packed_ids = adapter.layout.vocabulary.get("embedding_ids")
    own = [] if packed_ids is None else unpack(packed_ids, loaded.values)[-4:].tolist()
    return [first, *own, *adapter.invocation_tokens, *rest]
