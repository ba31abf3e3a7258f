"""Pictures as people save them, and where the server gets them from."""

import base64
import struct
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image

from hookhost_vision import sources
from hookhost_vision.pictures import decode
from hookhost_vision.sources import load
from hookspecs import RequestError
from support.vision import data_url, saved

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
FLAG = Image.new("RGB", (64, 32), RED)
FLAG.paste(BLUE, (32, 0, 64, 32))
FILE = saved(FLAG)
GREYS = Image.fromarray(np.tile(np.repeat([60, 200], 32), (32, 1)).astype(np.uint8))


def turned(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(FLAG.rotate(90, expand=True), format, exif=exif)


def see_through():
    picture = FLAG.convert("RGBA")
    picture.paste((0, 0, 0, 0), (32, 0, 64, 32))
    return picture


SAVED = {
    "JPEG": (saved(FLAG, "JPEG"), RED, BLUE),
    "progressive JPEG": (saved(FLAG, "JPEG", progressive=True), RED, BLUE),
    "turned JPEG": (turned("JPEG"), RED, BLUE),
    "turned WebP": (turned("WEBP"), RED, BLUE),
    "JPEG with a second picture": (
        saved(FLAG, "MPO", save_all=True, append_images=[GREYS.convert("RGB")]), RED, BLUE,
    ),
    "CMYK JPEG": (saved(FLAG.convert("CMYK"), "JPEG"), RED, BLUE),
    "grey JPEG": (saved(GREYS, "JPEG"), [60] * 3, [200] * 3),
    "16-bit PNG": (saved(Image.fromarray(np.array(GREYS, np.uint16) * 257)), [60] * 3, [200] * 3),
    "palette PNG": (saved(FLAG.convert("P")), RED, BLUE),
    "transparent PNG": (saved(see_through()), RED, WHITE),
    "PNG with a transparent colour": (saved(FLAG, transparency=BLUE), RED, WHITE),
    "transparent palette PNG": (saved(see_through().quantize()), RED, WHITE),
    "transparent WebP": (saved(see_through(), "WEBP", lossless=True), RED, WHITE),
    "moving GIF": (saved(FLAG, "GIF", save_all=True, append_images=[GREYS]), RED, BLUE),
    "BMP": (saved(FLAG, "BMP"), RED, BLUE),
}  # fmt: skip


@pytest.mark.parametrize("kind", SAVED)
def test_a_picture_looks_as_it_does_in_a_viewer(kind):
    file, left, right = SAVED[kind]
    picture = decode(file)
    assert (picture.mode, picture.size) == ("RGB", FLAG.size)
    np.testing.assert_allclose([picture.getpixel((x, 16)) for x in (8, 56)], [left, right], atol=4)


def claiming(side):
    """A small PNG whose header says otherwise."""
    header = b"IHDR" + struct.pack(">II", side, side) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:]


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (b"", "not a JPEG"),
        (saved(FLAG, "EPS"), "not a JPEG"),
        (FILE[:-30], "broken"),
        (saved(FLAG, "JPEG")[:-20], "broken"),
        *((claiming(side), "more than 67,108,864 pixels") for side in (8193, 10_000, 100_000)),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused(file, problem):
    with pytest.raises(RequestError, match=problem):
        decode(file)


def test_base64_as_tools_write_it():
    file = bytes(range(256))
    plain = base64.b64encode(file).decode()
    safe, wrapped = base64.urlsafe_b64encode(file).decode(), base64.encodebytes(file).decode()
    for text in plain, plain.rstrip("="), safe, wrapped.replace("\n", "\r\n"), quote(plain):
        assert load(f"DATA:image/jpg;name=a.jpg;BASE64,{text}", ()) == file


@pytest.fixture(scope="module")
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            moved = self.path.startswith(("/to/", "/loop"))
            self.send_response(302 if moved else 404 if self.path == "/missing" else 200)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            if self.path == "/slow":
                done.wait(30)
            with suppress(OSError):
                self.wfile.write(FILE * (100 if self.path == "/large" else 1))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        done, server.asked, server.host = threading.Event(), [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        done.set()
        server.shutdown()


def test_a_named_host_is_fetched_from(site):
    for domain in site.host, "127.0.0.1":
        assert load(f"http://{site.host}/to//flag.png", [domain]) == FILE


@pytest.mark.parametrize(
    ("url", "domains", "requests"),
    [
        ("http://{host}/a", [], 0),
        ("http://{host}/a", ["localhost", "127.0.0.1:1", "27.0.0.1", ""], 0),
        ("http://localhost@{host}/a", ["localhost"], 0),
        ("http://localhost\\@{host}/a", ["localhost"], 0),
        ("http://{host}/to/http://localhost:{port}/a", ["127.0.0.1"], 1),
        ("http://{host}/to///localhost:{port}/a", ["127.0.0.1"], 1),
    ],
)
def test_no_other_is(site, url, domains, requests):
    site.asked.clear()
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        load(url.format(host=site.host, port=site.server_port), domains)
    assert len(site.asked) == requests


def test_no_file_is_read(site, tmp_path):
    (file := tmp_path / "flag.png").write_bytes(FILE)
    for url in str(file), file.as_uri(), f"http://{site.host}/to/{file.as_uri()}":
        with pytest.raises(RequestError, match="must begin with data:"):
            load(url, ["127.0.0.1", ""])


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("http://{host}/missing", "status 404"),
        ("http://{host}/loop", "redirects more than 5 times"),
        ("http://{host}/large", "larger than"),
        ("http://{host}/slow", "took over"),
        ("http://127.0.0.1:port/", "not valid"),
        ("http://127.0.0.1:99999/", "not valid"),
        (data_url(FILE * 100), "larger than"),
        ("data:image/png,abc", "must begin like"),
        ("data:image/png;base64,é!", "not valid base64"),
    ],
    ids=range(9),
)
def test_a_fetch_has_limits(site, monkeypatch, url, problem):
    monkeypatch.setattr(sources, "MAX_BYTES", 10 * len(FILE))
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.2 if "slow" in url else 30)
    with pytest.raises(RequestError, match=problem):
        load(url.format(host=site.host), ["127.0.0.1"])
