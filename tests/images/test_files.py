"""Photos as people save them, and the URLs that bring them."""

import base64
import contextlib
import http.server
import io
import struct
import threading
import time
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from compiled_lora import RequestError
from compiled_lora.images import sources
from compiled_lora.images.decoding import OpenImage
from compiled_lora.images.sources import MAX_IMAGE_BYTES, read_url
from tests.images.vision import data_url, photo, saved

PHOTO = photo(1, 96, 64)
GREY = PHOTO.convert("L")
PNG = saved(PHOTO)


def _lying_on_its_side(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(PHOTO.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=98)


def _half_clear(mode):
    """A drawing whose right half is transparent black, and how it looks."""
    image = PHOTO.convert(mode)
    looks = image.convert("RGB")
    looks.paste("white", (48, 0, 96, 64))
    if mode == "P":
        image.paste(255, (48, 0, 96, 64))
        image.putpalette([*image.getpalette(), *[0] * 768][:768])
        return saved(image, transparency=255), looks
    image.paste(0, (48, 0, 96, 64))
    return saved(image), looks


FILES = {
    "JPEG": (saved(PHOTO, "JPEG", quality=98), PHOTO),
    "progressive": (saved(PHOTO, "JPEG", quality=98, progressive=True), PHOTO),
    "CMYK": (saved(PHOTO.convert("CMYK"), "JPEG", quality=98), PHOTO),
    "a phone's, with a second frame": (
        saved(PHOTO, "MPO", quality=98, save_all=True, append_images=[photo(2, 96, 64)]),
        PHOTO,
    ),
    **{f"rotated {kind}": (_lying_on_its_side(kind), PHOTO) for kind in ("JPEG", "PNG", "WEBP")},
    **{f"transparent {mode}": _half_clear(mode) for mode in ("RGBA", "LA", "P")},
    "palette": (saved(PHOTO.quantize()), PHOTO.quantize()),
    "GIF": (saved(PHOTO.quantize(), "GIF"), PHOTO.quantize()),
    "WebP": (saved(PHOTO, "WEBP", lossless=True), PHOTO),
    "BMP": (saved(PHOTO, "BMP"), PHOTO),
    "grey": (saved(GREY), GREY),
    "grey in 16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "black and white": (saved(GREY.convert("1")), GREY.convert("1")),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("is_opened", [False, True])
def test_a_photo_looks_as_its_sender_saw_it(name, is_opened):
    data, looks = FILES[name]
    pixels = OpenImage(Image.open(io.BytesIO(data)) if is_opened else data).decode()
    assert (pixels.mode, pixels.size) == ("RGB", looks.size)
    difference = np.abs(np.asarray(pixels).astype(int) - np.asarray(looks.convert("RGB")))
    assert difference.mean() <= (0 if data.startswith(b"\x89PNG") else 6)


def test_the_hash_tells_apart_equal_bytes_in_other_shapes_or_colours():
    black = [Image.new("RGB", size) for size in ((4, 6), (6, 4))]
    red = Image.new("P", (4, 6))
    red.putpalette([255, 0, 0])
    hashes = [OpenImage(each).content_hash() for each in (*black, red, Image.new("P", (4, 6)))]
    assert len(set(hashes[:3])) == 3
    assert hashes[3] == hashes[0]


def png_header(width, height):
    """A PNG that claims this size, and has no pixels to decode."""
    chunk = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:50]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (png_header(8193, 8192), "more than the limit of 67,108,864 pixels"),
        (png_header(10**5, 10**5), "more than the limit of 67,108,864 pixels"),
        (png_header(1, 201), "1 x 201, and one side may be at most 200 times"),
        (PNG + bytes(MAX_IMAGE_BYTES), "more than the limit of 20,971,520 bytes"),
        (saved(PHOTO, "TIFF"), "is none of JPEG, PNG, WEBP, GIF, BMP"),
        (b"", "it is damaged"),
    ],
    ids=["large", "vast", "thin", "long", "TIFF", "empty"],
)
def test_the_limits_need_no_decoding(data, message):
    with pytest.raises(RequestError, match=message):
        OpenImage(data)


@pytest.mark.parametrize("name", ["JPEG", "palette", "WebP", "GIF", "BMP"])
def test_a_damaged_file_is_refused_or_else_decoded(name):
    data, _ = FILES[name]
    with pytest.raises(RequestError, match="damaged"):
        OpenImage(data[: len(data) // 2]).decode()
    rng = np.random.default_rng(0)
    for _ in range(200):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(200, size=2)] = rng.integers(256, size=2)
        with contextlib.suppress(RequestError):
            assert OpenImage(damaged.tobytes()).decode().mode == "RGB"


@pytest.mark.parametrize(
    "url",
    [
        data_url(PNG),
        data_url(PNG, "jpeg"),
        "DATA:application/octet-stream;name=a.png;base64," + base64.encodebytes(PNG).decode(),
    ],
    ids=["plain", "of another type", "in lines"],
)
def test_a_data_url(url):
    assert read_url(url, ()) == PNG


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png,abc", "must start as"),
        ("data:image/png;base64,b'abcd'", "not base64"),
        ("data:image/png;base64,é", "not base64"),
        ("data:video/mp4;base64,abcd", "audio and video are not supported"),
        ("data:image/png;base64," + "A" * 2 * MAX_IMAGE_BYTES, "20,971,520 bytes"),
    ],
    ids=["not encoded", "a repr", "not ASCII", "video", "long"],
)
def test_a_bad_data_url(url, message):
    with pytest.raises(RequestError, match=message):
        read_url(url, ())


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        action, _, argument = self.path[1:].partition("/")
        self.send_response({"to": 302, "again": 307, "missing": 404}.get(action, 200))
        self.send_header("Location", argument or self.path)
        if action == "claims":
            self.send_header("Content-Length", argument)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(PNG)
            while action in ("endless", "slow"):
                self.wfile.write(bytes(2**20 if action == "endless" else 1))
                time.sleep(0.05 * (action == "slow"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hosting():
    """A web server of the test's own, which notes what it is asked for."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.paths = []
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with hosting() as server:
        yield server


def test_an_allowed_host_is_fetched_through_its_redirects(site):
    assert read_url(f"http://{site.host}/to//photo", ["127.0.0.1"]) == PNG
    assert site.paths == ["/to//photo", "/photo"]


def test_no_other_host_is_asked_even_by_a_redirect(site):
    with hosting() as other:
        for url, allowed in (
            (f"http://{other.host}/photo", []),
            (f"http://{other.host}/photo", [site.host]),
            (f"http://{site.host}/to/http://{other.host}/photo", [site.host]),
        ):
            with pytest.raises(
                RequestError, match=r"'127\.0\.0\.1' is not in allowed_media_domains"
            ):
                read_url(url, allowed)
        with pytest.raises(RequestError, match="a user's name"):
            read_url(f"http://{site.host}@{other.host}/photo", [site.host])
    assert not other.paths


def test_no_local_file_is_read(site, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(PNG)
    for url in (str(path), path.as_uri(), f"http://{site.host}/to/{path.as_uri()}"):
        with pytest.raises(RequestError, match="local files are never read"):
            read_url(url, [site.host, "localhost"])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "answered with HTTP 404"),
        ("again", "redirects more than 5 times"),
        ("claims/99999999", "20,971,520 bytes"),
        ("endless", "20,971,520 bytes"),
        ("slow", "took more than 1 s"),
        ("a b", "cannot be fetched"),
    ],
)
def test_a_bad_answer_is_refused(site, monkeypatch, path, message):
    monkeypatch.setattr(sources, "FETCH_SECONDS", 1 if path == "slow" else 30)
    with pytest.raises(RequestError, match=message):
        read_url(f"http://{site.host}/{path}", [site.host])
