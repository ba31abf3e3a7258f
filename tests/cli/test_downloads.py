"""What is fetched from the hub, and what is refused first. The hub is a mock on loopback."""

import json
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

import pytest
from huggingface_hub import HfApi, constants, hf_hub_download
from safetensors import safe_open

from hookhost_lora.files import find_adapter
from hookspecs import Config, ConfigError, RequestError
from hookspecs.model_files import read_json, weight_files
from host.cli.serve import parse_settings
from host.common.model_source import find_model
from host.plugins.claims import claims_of, with_claimants
from host.plugins.settings import Settings
from host.runtime.launcher import Launcher
from host.runtime.preflight import Order, check
from support.families import families

REPO, INDEX = "owner/model", "model.safetensors.index.json"
SMALL = {"config.json": {"model_type": "llama"}, "tokenizer.json": {}}


def digest(data):
    return sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests.append(path)
        _, _, rest = path.partition(f"{REPO}/")
        kind, revision, name = [*(rest or "revision/main").split("/", 2), None][:3]
        branch = next((b for b in hub.branches if revision in (b, digest(b.encode()))), None)
        if not branch:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit = digest(branch.encode())
        files = {n: json.dumps(content).encode() for n, content in hub.branches[branch].items()}
        if kind == "revision":
            return self.answer(200, json.dumps({"id": REPO, "sha": commit}).encode())
        if kind == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(data), "oid": digest(data)}
                for n, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if hub.gated:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        return self.answer(200, files[name], {"ETag": digest(files[name]), "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in dict(headers, **{"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`branches` holds each one's files, as JSON values."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.branches, server.requests, server.gated = {}, [], False
        monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{server.server_port}")
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name in "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY":
            monkeypatch.setattr(constants, name, True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert HfApi().endpoint == url
        Thread(target=partial(server.serve_forever, 0.01)).start()
        yield server
        server.shutdown()


def weights_asked_for(hub):
    return {path.split("/", 5)[5] for path in hub.requests if path.endswith(".safetensors")}


def index_of(*shards):
    return {INDEX: {"weight_map": dict(enumerate(shards))}}


@pytest.mark.parametrize(
    ("index", "wanted", "others"),
    [
        (True, {"layers-0.safetensors", "more/[1].safetensors"}, {"model.safetensors"}),
        (False, {"model.safetensors"}, {"consolidated.safetensors", "model-old.safetensors"}),
        (False, {"weights.safetensors"}, {"onnx/model.safetensors"}),
    ],
)
def test_only_the_weights_that_will_be_read_are_fetched(hub, index, wanted, others):
    hub.branches["main"] = (
        SMALL | dict.fromkeys(wanted | others) | (index_of(*wanted) if index else {})
    )
    folder = find_model(REPO)
    assert {str(file.relative_to(folder)) for file in folder.rglob("*.safetensors")} == wanted
    assert {*weight_files(folder)} == {folder / name for name in wanted}
    hub.requests.clear()
    assert find_model(REPO) == folder and not hub.requests


@pytest.mark.parametrize("cached", ["not", "by the host", "by transformers"])
def test_a_pooler_gets_the_subfolders_of_the_modules(hub, cached):
    listed = [{"type": "Any", "path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    wanted = {"1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"}
    files = dict.fromkeys([*wanted, "model.safetensors", "onnx/config.json", "2_Dense/model.bin"])
    hub.branches["main"] = SMALL | files | {"modules.json": listed}
    if cached == "by the host":
        assert not [*find_model(REPO).glob("*/*")]
    for name in [*SMALL, "model.safetensors"] if cached == "by transformers" else ():
        hf_hub_download(REPO, name)
    folder = find_model(REPO, pools=lambda _: True)
    assert {str(file.relative_to(folder)) for file in folder.glob("*/*")} == wanted
    hub.requests.clear()
    assert find_model(REPO, pools=lambda _: True) == folder and not hub.requests


def test_an_index_whose_shards_are_gone_says_nothing_of_the_single_file(hub):
    hub.branches["main"] = SMALL | index_of("gone.safetensors") | {"model.safetensors": 0}
    seen = []
    find_model(REPO, preflight=lambda _, tensors: seen.append(tensors))
    assert (seen, weights_asked_for(hub)) == ([[]], {"model.safetensors"})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (SMALL | index_of("a.safetensors", "b.safetensors"), "lacks the shard b.safetensors"),
        ({"config.json": {}}, "no tokenizer.json"),
        ({"adapter_config.json": {}}, "is a LoRA adapter"),
    ],
)
def test_an_incomplete_repository_is_refused_before_its_weights(hub, files, cause):
    hub.branches["main"] = files | {"a.safetensors": 0}
    with pytest.raises(ConfigError, match=cause):
        find_model(REPO)
    assert not weights_asked_for(hub)


def test_a_revision_pins_the_model(hub, tmp_path):
    for branch in "main", "v1":
        hub.branches[branch] = SMALL | {"model.safetensors": branch}
    for revision, expected in (None, "main"), ("v1", "v1"), (digest(b"v1"), "v1"), (None, "main"):
        file = find_model(REPO, revision=revision) / "model.safetensors"
        assert json.loads(file.read_text()) == expected
    with pytest.raises(ConfigError, match=r"it has no branch, tag or commit v2$"):
        Launcher(parse_settings([REPO, "--revision", "v2"]))
    with pytest.raises(ConfigError, match="--revision is for a model from the hub"):
        find_model(str(tmp_path), revision="v1")


def test_a_gated_repository_says_what_to_do(hub):
    hub.branches["main"], hub.gated = SMALL, True
    with pytest.raises(ConfigError, match="accept its licence on its page, and set HF_TOKEN"):
        find_model(REPO)


def test_a_refusal_stops_the_download(hub):
    def refuse(folder, tensors):
        raise ConfigError(f"{read_json(folder / 'config.json')['model_type']} with {tensors}")

    hub.branches["main"] = SMALL | index_of("a.safetensors") | {"a.safetensors": 0}
    with pytest.raises(ConfigError, match=r"^llama with \['0'\]$"):
        find_model(REPO, preflight=refuse)
    assert not weights_asked_for(hub)


@pytest.mark.slow
def test_a_server_refuses_a_model_before_its_weights(hub, tiny_checkpoint):
    config = read_json(tiny_checkpoint("gpt_oss") / "config.json")
    hub.branches["main"] = SMALL | index_of("a.safetensors") | {"a.safetensors": 0}
    hub.branches["main"]["config.json"] = config
    with pytest.raises(ConfigError, match=r"^the checkpoint lacks the tensor model\.embed_tokens"):
        Launcher(parse_settings([REPO]))
    assert not weights_asked_for(hub)


@pytest.fixture
def preflight(tiny_checkpoint, tmp_path):
    """In this process. The tensors in `toggled` join the index, or leave it."""

    def run(family, changes=(), toggled=(), **options):
        source = tiny_checkpoint(family)
        raw = read_json(source / "config.json") | dict(changes)
        (tmp_path / "config.json").write_text(json.dumps(raw))
        tensors = {*safe_open(source / "model.safetensors", "pt").keys()} ^ {*toggled}
        settings = with_claimants(Settings(Config(**options), {}), claims_of(raw))
        check(Order(settings, str(tmp_path), [*tensors], str(tmp_path)))

    return run


def quantized(method, **fields):
    return {"quantization_config": {"quant_method": method, **fields}}


@pytest.mark.parametrize("family", [*families("qwen4_exp"), "gpt2"])
def test_every_family_passes_with_its_own_tensors_and_no_more(preflight, family):
    preflight(family, toggled=["mtp.fc.weight", "lm_head.bias"])
    with pytest.raises(ConfigError, match=r"tensor model\.extra\.weight has no place"):
        preflight(family, toggled=["model.extra.weight"])


@pytest.mark.parametrize(
    ("family", "changes", "toggled"),
    [
        ("llama", {"tie_word_embeddings": True}, []),
        ("llama", {"tie_word_embeddings": True}, ["lm_head.weight"]),
        ("llama", quantized("awq"), ["model.layers.0.mlp.up_proj.qweight"]),
        ("glm4_moe", {}, ["model.layers.4.eh_proj.weight"]),
    ],
)
def test_what_may_load_passes(preflight, family, changes, toggled):
    preflight(family, changes, toggled)
    with pytest.raises(ConfigError, match="exceeds the model's 4096 positions"):
        preflight(family, changes, toggled, max_model_len=5000)


@pytest.mark.parametrize(
    ("family", "changes", "options", "cause"),
    [
        ("llama", {"model_type": "unheard_of"}, {}, "'unheard_of' is not supported"),
        ("llama", {"model_type": "gemma2"}, {}, "its attention takes softcap"),
        ("llama", {"num_hidden_layers": 3}, {}, r"model\.layers\.3\..* has no place"),
        ("llama", quantized("modelopt"), {}, r"quantized \(modelopt\)"),
        ("llama", quantized("awq", version="gemv"), {}, "plugin quantized: .*gemv"),
        ("llama", quantized("awq"), {"quantization": "int8"}, "quantized already"),
        ("llama", {"intermediate_size": 2**31 - 2}, {}, "the model needs .* GiB"),
        ("llama", {}, {"tensor_parallel_size": 3}, "does not divide this model"),
        ("llama", {"hidden_act": "relu"}, {}, "hidden_act"),
    ],
)
def test_what_the_config_and_the_index_show_is_refused(preflight, family, changes, options, cause):
    with pytest.raises(ConfigError, match=cause):
        preflight(family, changes, **options)


@pytest.mark.parametrize("formats", [["bin"], ["safetensors", "bin"]])
def test_an_adapter_comes_with_one_file_of_weights_and_then_needs_no_hub(hub, formats):
    weights = [f"adapter_model.{suffix}" for suffix in formats]
    hub.branches["main"] = dict.fromkeys(["adapter_config.json", "optimizer.pt", *weights], 0)
    folder = find_adapter(REPO)
    assert {file.name for file in folder.iterdir()} == {"adapter_config.json", weights[0]}
    hub.requests.clear()
    assert (find_adapter(REPO), hub.requests) == (folder, [])
    hub.branches.clear()
    with pytest.raises(RequestError, match="owner/other is not a folder, and the hub did not give"):
        find_adapter("owner/other")
