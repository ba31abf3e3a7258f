"""The hub's own client, against a mock on loopback."""

import json
import threading
from functools import partial
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from hookhost_gguf.files import find_files
from hookhost_gguf.index import read_index
from hookspecs import ConfigError

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        status, body = 200, files.get(path.rpartition("/")[2])
        if path.removesuffix(f"/revision/{COMMIT}") == "/api/models/owner/m-GGUF":
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            body = json.dumps({"id": "owner/m-GGUF", "sha": COMMIT, "siblings": siblings}).encode()
        elif body is None:
            status, body = 404, b""
        elif hub.ranges and (wanted := self.headers["Range"]):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        elif self.command == "GET":
            hub.downloads.append(path)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.ranges = tmp_path / "repo", True
        server.requests, server.downloads = [], []
        server.folder.mkdir()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=partial(server.serve_forever, 0.01)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_tag_is_downloaded_once(ranges, hub, draft, source):
    hub.ranges = ranges
    draft().write(hub.folder / "m-Q4_0.gguf", "Q4_0", split_max_tensors=20)
    draft().write(hub.folder / "m-Q8_0.gguf", "Q8_0")
    index = read_index(source("owner/m-GGUF:q4_0"))
    assert index["lm_head.weight"].spans[0].type == "Q4_0"
    assert len(set(hub.downloads)) == 2
    hub.requests.clear()
    assert read_index(source("owner/m-GGUF:Q4_0")) == index and not hub.requests


def test_a_revision_takes_only_its_own_commit(hub, draft):
    draft().write(hub.folder / "m-Q4_0.gguf", "Q4_0")
    pinned = partial(find_files, "owner/m-GGUF:Q4_0", len)
    files = pinned(COMMIT)
    hub.requests.clear()
    assert pinned(COMMIT) == files and not hub.requests
    with pytest.raises(ConfigError, match="the hub did not give it"):
        pinned("b" * 40)


def test_without_a_tag_the_usual_one_is_taken(hub, draft, source):
    for kind in "F16", "Q8_0":
        draft().write(hub.folder / f"m-{kind}.gguf", kind)
    assert read_index(source("owner/m-GGUF"))["lm_head.weight"].spans[0].type == "Q8_0"


def test_another_cached_file_stands_in_only_offline(hub, draft, source, monkeypatch):
    def kind(name):
        return read_index(source(name))["lm_head.weight"].spans[0].type

    for one in "Q4_0", "Q8_0":
        draft().write(hub.folder / f"m-{one}.gguf", one)
    assert kind("owner/m-GGUF:Q4_0") == "Q4_0"
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert kind("owner/m-GGUF") == "Q4_0"
    assert kind("owner/m-GGUF") == "Q8_0"


def test_refusals_come_before_the_download(hub, draft, source):
    model = draft()
    model.metadata["tokenizer.ggml.pre"] = "new"
    for name in "m-Q4_K_M", "m-UD-IQ2_XS", "mmproj-F16":
        model.write(hub.folder / f"{name}.gguf")
    for name, cause in {
        "owner/m-GGUF:Q4_K_M": "pre-tokenizer 'new' is unknown",
        "owner/m-GGUF:F16": "no file with the tag F16; its tags are Q4_K_M, UD-IQ2_XS$",
        "owner/other:F16": "it has no model of that name",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            source(name)
    assert not hub.downloads


def test_a_safetensors_repository_is_declined(hub, source):
    for name in "config.json", "model.safetensors":
        (hub.folder / name).touch()
    assert source("owner/m-GGUF") is None


def test_offline_says_so(source, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE is set"):
        source("owner/m-GGUF:Q4_0")
