"""Reads a prompt's images on the thread that prepares it, and writes their tokens into it."""

import contextlib
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Final, NamedTuple, NoReturn, Self

from ..api.config import EngineConfig
from ..errors import RequestError, shorten
from ..images.processed import ProcessedImage, PromptImages
from ..images.sources import read_url
from ..model.hf.processor import ImageProcessor
from ..scheduler.limits import Limits
from ..utils.plural import counted

if TYPE_CHECKING:
    from ..images.decoding import OpenImage

MAX_PROMPT_PIXELS: Final = 2**29
_CACHE_BYTES = 2**29
_MAX_DECODERS = 4
"""Images that are decoded at once, each of which may take a gigabyte for a moment."""


class NoImages(NamedTuple):
    """Takes an `ImageReader`'s place for a model that is served without images."""

    reason: str

    def for_count(self, count: int, param: str) -> NoReturn:
        raise RequestError(f"this model takes no images: {self.reason}", param)


class ImageReader:
    """Turns images as clients give them into a prompt's. Safe on any thread.

    It keeps the newest results, since each turn of a chat brings all of the earlier images again.
    """

    def __init__(
        self, config: EngineConfig, processor: ImageProcessor, limits: Limits, *, is_two_way: bool
    ) -> None:
        self.processor = processor
        self._config = config
        self._limits = limits
        self._is_two_way = is_two_way
        self._decoders = threading.Semaphore(_MAX_DECODERS)
        self._lock = threading.Lock()
        self._newest: OrderedDict[bytes, ProcessedImage] = OrderedDict()
        self._num_bytes = 0

    def for_count(self, count: int, param: str) -> Self:
        """This reader, if a prompt may have so many images. `param` is to blame if not."""
        if count > (limit := self._config.max_images):
            most = counted(limit, "image")
            message = f"a prompt may have {most} (limit_mm_per_prompt), not {count}"
            raise RequestError(message, param)
        return self

    def read(
        self, sources: Sequence[object], cache_salt: str | None, param: str
    ) -> list[ProcessedImage]:
        """Check all of a prompt's images, and only then decode them."""
        from ..images.decoding import OpenImage

        opened = []
        for number, source in enumerate(sources, 1):
            with _blaming(number, param):
                if isinstance(source, str):
                    source = read_url(source, self._config.allowed_media_domains)
                opened.append(OpenImage(source))
        if sum(image.num_pixels for image in opened) > MAX_PROMPT_PIXELS:
            raise RequestError(f"a prompt's images may have {MAX_PROMPT_PIXELS:,} pixels", param)
        images: list[ProcessedImage] = []
        while opened:  # which lets go of each one's pixels
            with _blaming(len(images) + 1, param):
                images.append(self._processed(opened.pop(0), cache_salt))
                self._check_room(images)
        return images

    def expand_text(self, text: str, images: Sequence[ProcessedImage]) -> str:
        """A prompt's text, with each image's tokens in the place of its placeholder."""
        first, *others = text.split(self.processor.placeholder)
        pairs = zip(images, others, strict=True)
        return first + "".join(image.text + after for image, after in pairs)

    def expand_ids(self, token_ids: list[int], images: Sequence[ProcessedImage]) -> list[int]:
        """Likewise for token ids, unless they are a processor's, and have those tokens already."""
        if token_ids.count(self.processor.image_token_id) == sum(i.num_features for i in images):
            return token_ids
        placeholder = self.processor.placeholder_id
        self.check_placeholders(token_ids.count(placeholder), len(images), "prompt")
        remaining = iter(images)
        parts = (next(remaining).token_ids if each == placeholder else [each] for each in token_ids)
        return [each for part in parts for each in part]

    def check_placeholders(self, count: int, num_images: int, param: str) -> None:
        """Refuse a prompt that has this many, unless it has as many images."""
        if count != num_images:
            raise RequestError(
                f"the prompt has {self.processor.placeholder!r} {counted(count, 'time')}, "
                f"and needs it once for each image: it has {counted(num_images, 'image')}",
                param,
            )

    def place(self, images: Sequence[ProcessedImage], token_ids: Sequence[int]) -> PromptImages:
        """Find the images in a prompt's final token ids."""
        token_id = self.processor.image_token_id
        placed = PromptImages(images, token_ids, token_id, is_two_way=self._is_two_way)
        longest = max(map(len, placed.two_way_spans), default=0)
        if longest > (limit := self._limits.max_num_batched_tokens):
            raise RequestError(
                f"this model takes an image's {longest} tokens in one step, and "
                f"max_num_batched_tokens is {limit}: raise it",
                "prompt",
            )
        return placed

    def _check_room(self, images: Sequence[ProcessedImage]) -> None:
        count = sum(image.num_features for image in images)
        if count > (limit := self._limits.max_model_len):
            raise RequestError(
                f"with it the prompt's images take {count} tokens, and max_model_len is {limit}: "
                "send fewer or smaller images, or raise max_model_len"
            )

    def _processed(self, opened: "OpenImage", cache_salt: str | None) -> ProcessedImage:
        with self._decoders:
            key = hashlib.sha256(opened.content_hash() + ascii(cache_salt).encode()).digest()
            with self._lock:
                if image := self._newest.get(key):
                    self._newest.move_to_end(key)
                    return image
            pixels = opened.decode()
            try:
                image = self.processor.process(pixels, key)
            except (ValueError, RuntimeError, ArithmeticError) as error:
                message = f"the model's processor refuses it: {shorten(str(error))}"
                raise RequestError(message) from error
        self._keep(image)
        return image

    def _keep(self, image: ProcessedImage) -> None:
        with self._lock:
            if self._newest.setdefault(image.content_hash, image) is image:
                self._num_bytes += image.nbytes
            while self._num_bytes > _CACHE_BYTES:
                self._num_bytes -= self._newest.popitem(last=False)[1].nbytes


@contextlib.contextmanager
def _blaming(number: int, param: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"cannot use image {number}: {error}", param) from error
