"""RPC and weight updates on live servers."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hookhost_worker_ext.sender import UpdateError, WeightSender
from hookspecs.testing import Server, wait_until

FLAGS = "--plugins", "worker_ext", "--admin"
ASKED = {"prompt": "a prompt that is long enough to leave its first blocks in the prefix cache"}
ASKED |= {"seed": 1, "logprobs": 3, "ignore_eos": True}
NORM, HEAD = "model.norm.weight", "lm_head.weight"

DYING_TRAINER = """
import os, sys
from safetensors.torch import load_file
from hookhost_worker_ext.channel import Channel
from hookhost_worker_ext.sender import WeightSender

tensors = list(load_file(sys.argv[2]).items())
sender = WeightSender(sys.argv[1], packed=False)
sender.start()
sender.send(tensors[:10])
broadcast, left = Channel._broadcast, iter(range(5))
Channel._broadcast = lambda *a: os._exit(9) if next(left, None) is None else broadcast(*a)
sender.send(tensors[10:])
"""


def answer(server, **fields):
    return server.complete(**ASKED | fields)["choices"][0]


def post(server, path, status=200, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["error"]["message"]


class Live:
    """A server on the old weights, and what servers that start on each version answer."""

    def __init__(self, server, old, new, fresh):
        self.server, self.old, self.new = server, old, new
        self.file = str(new / "model.safetensors")
        self.answers = {"old": answer(server), "new": answer(fresh)}
        assert self.answers["old"] != self.answers["new"]

    def version(self):
        found = answer(self.server)
        return next((name for name, known in self.answers.items() if known == found), "a mix")

    def rpc(self, method, status=200, timeout=None, **kwargs):
        body = {"method": method, "kwargs": kwargs, "timeout": timeout}
        return post(self.server, "/collective_rpc", status, **body)

    def begin(self, pool, tokens):
        """A request that is running, and that a pause keeps."""
        reply = pool.submit(answer, self.server, max_tokens=tokens)
        wait_until(lambda: self.server.metric("num_requests_running"))
        post(self.server, "/pause?mode=keep")
        assert self.server.metric("num_requests_running") == 1
        return reply


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def started(request, tiny_checkpoint, extensions):
    old, new = (tiny_checkpoint("qwen2", seed) for seed in (0, 1))
    shape = "--threads=1", "--dtype", "bfloat16", "--tensor-parallel-size", str(request.param)
    classes = "--worker-extension-cls", "sample_extensions.A,sample_extensions.Faulty"
    with Server(old, *shape, *FLAGS, *classes) as server:
        with Server(new, *shape) as fresh:
            live = Live(server, old, new, fresh)
        live.ranks = request.param
        yield live


@pytest.fixture
def live(started):
    post(started.server, "/resume")
    post(started.server, "/update_weights_from_disk", model_path=str(started.old))
    assert started.version() == "old"
    return started


@pytest.mark.parametrize("packed", [True, False])
def test_a_broadcast_gives_the_bits_of_a_fresh_server(live, packed):
    strided = {name: torch.stack([t, t], -1)[..., 0] for name, t in load_file(live.file).items()}
    tensors = list(strided.items())
    with WeightSender(live.server.url, packed=packed) as sender:
        sender.start()
        sender.send(tensors[:20])
        sender.send(tensors[20:])
        assert live.version() == "old"
        sender.finish("step 7")
        assert live.version() == "new"
        assert live.server.http.get("/weight_info").json() == {"weight_version": "step 7"}
        sender.push(load_file(live.old / "model.safetensors"))
        assert live.version() == "old"


def test_an_extension_reads_the_weights_that_an_update_left(live):
    tensors = load_file(live.file)
    del tensors[HEAD]
    with WeightSender(live.server.url) as sender:
        sender.push(tensors)
    assert live.rpc("differing", path=live.file)["results"] == [[HEAD]] * live.ranks
    assert "did you mean" in live.rpc("shapes", 400, names=[["lm_head.weights"]] * 2)


def test_ranks_that_read_different_weights_get_an_error_and_can_read_again(live):
    if live.ranks == 1:
        pytest.skip("it needs two ranks")
    for names in [[HEAD], []], [[HEAD], [HEAD, HEAD]], [[HEAD], ["model.embed_tokens.weight"]]:
        assert "every rank must read the same" in live.rpc("shapes", 500, names=names)
    live.rpc("shapes", 504, timeout=0.05, names=[[HEAD]] * 2, delays=[0, 0.5])
    assert live.rpc("shapes", names=[[HEAD]] * 2)["results"] == [[[259, 64]]] * 2
    assert live.rpc("differing", path=str(live.old / "model.safetensors"))["results"] == [[], []]


def test_replies_say_which_version_made_them(live):
    post(live.server, "/update_weights_from_disk", model_path=str(live.new), weight_version="v9")
    assert live.server.complete(**ASKED)["weight_version"] == "v9"
    stream = live.server.http.post("/v1/completions", json=ASKED | {"stream": True})
    assert stream.text.count('"weight_version":"v9"') == 16
    assert "typical_p" in post(live.server, "/v1/completions", 400, **ASKED, typical_p=0.5)


def test_an_update_whose_caller_has_left_holds_no_request_and_is_never_applied(live):
    server, update = live.server, {"model_path": str(live.new), "weight_version": "unwanted"}
    long = ASKED | {"max_tokens": 4000, "logprobs": None, "stream": True}

    def is_held():
        probes.append(pool.submit(live.version))
        wait_until(lambda: probes[-1].done() or server.metric("num_requests_waiting"))
        return not probes[-1].done()

    probes = []
    with ThreadPoolExecutor() as pool, server.http.stream("POST", "/v1/completions", json=long):
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as caller:
            caller.request("POST", "/update_weights_from_disk", json.dumps(update))
            wait_until(is_held)
        assert probes[-1].result() == "old"
        assert server.metric("num_requests_running") == 1
    wait_until(lambda: not server.metric("num_requests_running"))
    assert live.version() == "old"
    assert server.complete(**ASKED)["weight_version"] != "unwanted"


def test_a_folder_gives_the_bits_of_a_fresh_server(live):
    post(live.server, "/start_weight_update")
    post(live.server, "/update_weights", update_info={"path": str(live.new)})
    post(live.server, "/finish_weight_update")
    assert live.server.complete(**ASKED)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert live.version() == "new"
    assert "no update is open" in post(live.server, "/finish_weight_update", 409)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.nrom.weight", torch.ones(64), f"did you mean {NORM}"),
        (NORM, torch.ones(65), r"shape \(65,\)"),
        (NORM, torch.ones(64, dtype=torch.int32), "int32"),
    ],
)
def test_a_wrong_tensor_changes_nothing(live, name, tensor, message, tmp_path):
    tensors = load_file(live.file) | {name: tensor}
    with WeightSender(live.server.url) as sender, pytest.raises(UpdateError, match=message):
        sender.push(tensors)
    save_file(tensors, file := tmp_path / "model.safetensors")
    assert name in post(live.server, "/update_weights_from_disk", 400, model_path=str(tmp_path))
    assert name in live.rpc("load", 400, path=str(file), names=None)
    assert live.version() == "old"


def test_an_incomplete_folder_changes_nothing(live, tmp_path):
    path = str(tmp_path / "a checkpoint")
    assert "not a folder" in post(live.server, "/update_weights_from_disk", 400, model_path=path)
    Path(path).mkdir()
    save_file(dict(list(load_file(live.file).items())[:30]), f"{path}/model-1.safetensors")
    assert "lacks" in post(live.server, "/update_weights_from_disk", 400, model_path=path)
    assert live.version() == "old"


def test_a_trainer_that_dies_leaves_the_old_weights_and_room_for_the_next(live):
    command = [sys.executable, "-c", DYING_TRAINER, live.server.url, live.file]
    assert subprocess.run(command, timeout=120).returncode == 9
    wait_until(lambda: "no update is open" in post(live.server, "/finish_weight_update", 409))
    assert live.version() == "old"
    with WeightSender(live.server.url) as sender:
        sender.push(load_file(live.file))
    assert live.version() == "new"


def test_an_update_that_lacks_a_part_cannot_be_finished(live):
    tensors = list(load_file(live.file).items())
    with WeightSender(live.server.url) as sender:
        sender.start()
        sender.send(tensors[:20])
        with pytest.raises(UpdateError, match="shape"):
            sender.send({NORM: torch.ones(3)})
        assert "no update is open" in post(live.server, "/finish_weight_update", 409)
        sender.start()
        sender.send(tensors[:20])
    assert "no weight has changed" in post(live.server, "/finish_weight_update", 502)
    assert live.version() == "old"


def test_an_update_never_falls_between_the_choices_of_a_call(live):
    asked = {"prompt": [[5]] * 8, "n": 64, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    post(live.server, "/start_weight_update")
    post(live.server, "/update_weights", update_info={"path": str(live.new)})
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(live.server.complete, **asked)
        post(live.server, "/finish_weight_update")
    assert (
        len({choice["logprobs"]["token_logprobs"][0] for choice in reply.result()["choices"]}) == 1
    )


def test_requests_are_served_while_a_trainer_is_silent(live):
    info = {"names": [NORM], "dtype_names": ["float32"], "shapes": [[64]]}
    with ThreadPoolExecutor() as pool:
        with WeightSender(live.server.url) as sender:
            sender.start()
            sender.send({NORM: torch.zeros(64)})
            waiting = pool.submit(post, live.server, "/update_weights", 502, update_info=info)
            wait_until(sender._channel.all_listen)
            assert live.version() == "old"
            assert "has not returned" in post(live.server, "/finish_weight_update", 409)
        assert "no weight has changed" in waiting.result()


def test_an_update_is_refused_while_a_pause_keeps_a_request_and_then_waits_for_it(live):
    tokens = 300 // live.ranks**2
    alone = answer(live.server, max_tokens=tokens)
    post(live.server, "/start_weight_update")
    post(live.server, "/update_weights", update_info={"path": str(live.new)})
    with ThreadPoolExecutor() as pool:
        reply = live.begin(pool, tokens)
        for path in "/start_weight_update", "/finish_weight_update":
            assert "a pause keeps 1" in post(live.server, path, 409)
        assert "a pause keeps 1" in live.rpc("load", 409, path=live.file, names=None)
        post(live.server, "/resume")
        post(live.server, "/finish_weight_update")
        assert live.version() == "new"
        assert reply.result() == alone


def test_an_extension_s_load_aborts_what_has_begun(live):
    with ThreadPoolExecutor() as pool:
        reply = live.begin(pool, 4000)
        post(live.server, "/resume")
        live.rpc("load", path=live.file, names=None)
        assert reply.result()["finish_reason"] == "abort"
    assert live.version() == "new"


def test_a_load_counts_only_if_its_call_succeeds_on_every_rank(live):
    journal = Path(os.environ["JOURNAL"], "0")
    assert "AssertionError" in live.rpc("load", 500, path=live.file, names=None, fail=True)
    staged = journal.read_text().count("staged")
    late = live.rpc("load", 504, timeout=0.05, path=live.file, names=None, delay=0.5)
    assert late.startswith("rank 0: it timed out after 0.05 s")
    wait_until(lambda: journal.read_text().count("staged") > staged)
    if live.ranks == 2:
        assert "only one of" in live.rpc("load", 500, path=live.file, names=[NORM], ranks=[1])
    assert len(live.rpc("describe")["results"]) == live.ranks
    assert live.version() == "old"


def test_an_rpc_that_raises_names_its_rank_and_the_server_goes_on(live):
    message = live.rpc("fail_on_last_rank", 500, timeout=0.5)
    assert f"rank {live.ranks - 1}: KeyError: 'no such buffer'" in message
    assert "CancelledError" in live.rpc("be_cancelled", 500)
    assert "nested" in live.rpc("nest", 400)
    live.rpc("end_a_forked_child")
    assert live.version() == "old"


def test_only_public_methods_can_be_called(live):
    for method in "destroy_worker_extension", "init_worker_extension", "_private", "__init__":
        assert "not a public method" in live.rpc(method, 400)
    assert "unexpected keyword" in live.rpc("fail_on_last_rank", 400, colour=1)
    assert "timeout" in live.rpc("describe", 400, timeout=-1)
    assert "cannot be sent" in live.rpc("describe", 400, huge=2**70)
    assert live.server.http.post("/collective_rpc", content="{").status_code == 400
    assert live.server.http.get("/get_world_size").json() == {"world_size": live.ranks}
