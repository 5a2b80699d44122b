"""Runs the model's own processor, on one image at a time."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from ...api.config import EngineConfig
from ...api.vllm_options.rule import warn_once
from ...errors import ConfigError, UnsupportedModelError, shorten
from ...images.processed import NUM_POSITION_AXES, Indices, ProcessedImage
from .config import hub_options

if TYPE_CHECKING:
    from PIL.Image import Image

_INCIDENTAL_OPTIONS = {"data_format", "device", "disable_grouping", "return_tensors"}
"""Some releases save these, which say nothing of what an image becomes."""


class ImageProcessor:
    """Resizes an image, and writes its tokens, as in training. Safe on any thread."""

    def __init__(self, config: EngineConfig, whole: PreTrainedModel, dtype: torch.dtype) -> None:
        """`whole` is the multimodal model, and needs no weights."""
        self._processor: Any = transformers.AutoProcessor.from_pretrained(
            config.model, **hub_options(config)
        )
        if not all(hasattr(self._processor, part) for part in ("image_processor", "tokenizer")):
            raise UnsupportedModelError("it has no processor for images and text")
        self._options = dict(config.mm_processor_kwargs or {})
        self._dtype = dtype
        self._rope_index: Callable[..., Any] | None = getattr(
            whole.base_model, "get_rope_index", None
        )
        self.name = type(self._processor).__name__
        self.placeholder = str(getattr(self._processor, "image_token", None) or "")
        """What a prompt's text has in an image's place."""
        token_id = getattr(whole.config, "image_token_id", None)
        if not self.placeholder or not isinstance(token_id, int):
            raise UnsupportedModelError("it has no token that stands for an image")
        if not 0 <= token_id < whole.config.get_text_config().vocab_size:
            raise UnsupportedModelError("its image token is outside its vocabulary")
        self.image_token_id = token_id
        """What the prompt's ids have for each row of an image's features."""
        self.placeholder_id: int = self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        template = self._processor.chat_template
        self.chat_template: str | None = (
            template.get("default") if isinstance(template, dict) else template
        )
        self.encode("a")  # the first use clears a trainer's padding, which threads would race to do
        if self._options:
            self._take_options()

    @property
    def has_three_axes(self) -> bool:
        """Whether RoPE takes an image's rows by their time, height and width."""
        return self._rope_index is not None

    def process(self, image: "Image", content_hash: bytes = b"") -> ProcessedImage:
        """An RGB image as a prompt of its own. It raises whatever the processor does."""
        made = self._call(self.placeholder, [image], return_text_replacement_offsets=True)
        if not (replaced := made.pop("text_replacement_offsets", None)):
            raise UnsupportedModelError("its processor does not say which tokens are an image's")
        inputs = self._tensors(made)
        token_ids = inputs["input_ids"][0]
        positions = np.flatnonzero(token_ids.numpy() == self.image_token_id)
        if not len(positions):
            raise ValueError("it is given no image token")
        ((replacement,),) = replaced  # one text, with one placeholder
        text = replacement["replacement"]
        offsets = self._position_offsets(inputs)
        return ProcessedImage(content_hash, text, token_ids.tolist(), positions, offsets, inputs)

    def process_together(self, text: str, images: Sequence["Image"]) -> dict[str, Tensor]:
        """The whole model's inputs for a prompt with its placeholders, to check ours against."""
        return self._tensors(self._call(text, images))

    def encode(self, text: str) -> list[int]:
        """The token ids of a text, by the processor's own tokenizer."""
        return list(self._processor.tokenizer.encode(text, add_special_tokens=False))

    def differences(
        self, processor_config: Mapping[str, Any], image_processor_config: Mapping[str, Any]
    ) -> list[str]:
        """The settings in which a saved processor is not this one. Raises whatever that does."""
        different = [
            name
            for name, value in processor_config.items()
            if isinstance(own := vars(self._processor).get(name), int | str) and own != value
        ]
        images = self._processor.image_processor
        known = images.valid_kwargs.__annotations__.keys() - _INCIDENTAL_OPTIONS
        saved = processor_config.get("image_processor", image_processor_config)
        if options := {name: saved[name] for name in known if name in saved}:
            # Built, so that an older release's spelling of a setting is no difference.
            other = type(images)(**images.to_dict() | options)
            ours, theirs = (json.loads(each.to_json_string()) for each in (images, other))
            different += [n for n in known if (ours.get(n) or None) != (theirs.get(n) or None)]
        return sorted(different)

    def _call(self, text: str, images: Sequence["Image"], **options: object) -> dict[str, Any]:
        options |= {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
        made = self._processor(images=[list(images)], text=[text], **self._options | options)
        return dict(made)

    def _tensors(self, made: Mapping[str, object]) -> dict[str, Tensor]:
        tensors = {name: value for name, value in made.items() if isinstance(value, Tensor)}
        return {n: t.to(self._dtype) if t.is_floating_point() else t for n, t in tensors.items()}

    def _position_offsets(self, inputs: Mapping[str, Tensor]) -> Indices | None:
        """On the host, since even an image whose pages are cached shifts the text after it."""
        if self._rope_index is None:
            return None
        wanted = inspect.signature(self._rope_index).parameters.keys() & inputs.keys()
        positions, shift = self._rope_index(**{name: inputs[name] for name in wanted})
        if len(positions) != NUM_POSITION_AXES:
            raise UnsupportedModelError(f"its positions have {len(positions)} axes")
        offsets = positions[:, 0].T - torch.arange(positions.shape[-1])[:, None]
        later = shift.expand(1, NUM_POSITION_AXES)
        return cast(Indices, torch.cat([offsets, later]).long().numpy())

    def _take_options(self) -> None:
        """Check `mm_processor_kwargs`, since the processor passes over what it does not know."""
        images = self._processor.image_processor
        known = images.valid_kwargs.__annotations__
        if videos := getattr(self._processor, "video_processor", None):
            for name in self._options.keys() & videos.valid_kwargs.__annotations__.keys() - known:
                warn_once(f"mm_processor_kwargs.{name} has no effect: video is refused")
                del self._options[name]
        if unknown := [name for name in self._options if name not in known]:
            message = f"mm_processor_kwargs has {unknown[0]!r}, which {self.name} does not take"
            raise ConfigError(f"{message}: use {', '.join(sorted(known))}", "mm_processor_kwargs")
        try:
            # Some options count only when it is built, and others only when it is called.
            self._processor.image_processor = type(images)(**images.to_dict() | self._options)
            self.process(sample_image(640, 480))
        except Exception as error:  # its checks raise errors of their own
            message = f"{self.name} refuses mm_processor_kwargs: {shorten(str(error))}"
            raise ConfigError(message, "mm_processor_kwargs") from error


def sample_image(width: int, height: int) -> "Image":
    """A picture of no meaning, in which no two parts are alike."""
    from PIL import Image

    coarse = np.random.default_rng(width).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
