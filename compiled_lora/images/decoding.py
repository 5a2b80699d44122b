"""From an image as people send it to the upright RGB pixels that they see. It needs Pillow."""

import hashlib
import io
from typing import Final

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import RequestError, quote, shorten
from .sources import check_size

MAX_PIXELS: Final = 2**26
MAX_ASPECT_RATIO: Final = 200
"""Some processors enlarge the shorter side, so a thin image would grow without bound."""
FORMATS: Final = ("JPEG", "PNG", "WEBP", "GIF", "BMP")

_TOO_MANY_PIXELS = f"it has more than the limit of {MAX_PIXELS:,} pixels"


class OpenImage:
    """An image that is within the limits. Those are checked on its header, before any decoding."""

    def __init__(self, source: object) -> None:
        """`source` is a file's bytes, a PIL image, or an array of 8-bit pixels."""
        self._file_hash = hashlib.sha256(source).digest() if isinstance(source, bytes) else None
        self._image = _opened(source)
        shorter, longer = sorted(self._image.size)
        self.num_pixels = shorter * longer
        if self.num_pixels > MAX_PIXELS:
            raise RequestError(_TOO_MANY_PIXELS)
        if not shorter or longer > MAX_ASPECT_RATIO * shorter:
            raise RequestError(
                f"it is {self._image.width} x {self._image.height}, and one side may be at most "
                f"{MAX_ASPECT_RATIO} times the other"
            )
        self._pixels: Image.Image | None = None

    def content_hash(self) -> bytes:
        """Equal only for equal pixels. For a file it takes no decoding."""
        if self._file_hash:
            return self._file_hash
        pixels = self.decode()
        return hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).digest()

    def decode(self) -> Image.Image:
        """Its pixels, or those of its first frame. Raises RequestError."""
        try:
            self._pixels = self._pixels or _as_rgb(ImageOps.exif_transpose(self._image))
        except Exception as error:  # Pillow's decoders raise anything
            raise _damaged(error) from error
        return self._pixels


def _opened(source: object) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.ndim in (2, 3):
        try:
            return Image.fromarray(source)
        except TypeError:
            raise RequestError("an array must be [height, width, channels]") from None
    if not isinstance(source, bytes):
        raise RequestError(
            f"it must be a PIL image, a uint8 array, a file's bytes or a URL, not {quote(source)}"
        )
    check_size(len(source))
    try:
        return Image.open(io.BytesIO(source), formats=FORMATS)
    except Image.DecompressionBombError:
        raise RequestError(_TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise RequestError(f"it is damaged, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:
        raise _damaged(error) from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # which `convert` would clip, and not scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # what lies under it is often black, as its drawing is
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _damaged(error: Exception) -> RequestError:
    return RequestError(f"it is damaged: {shorten(str(error))}")
