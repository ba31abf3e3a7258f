"""Real servers on the GPU: with two ranks, and with the plugins that touch its memory."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save
from transformers import AutoModelForCausalLM

from gpu_check.models import WORST_IN_FLOAT32
from hookspecs.testing import Server, free_port, tiny

FLAGS = "--device", "cuda", "--kv-cache-tokens", "2048", "--max-num-seqs", "2", "--threads", "1"
FLAGS += "--max-num-batched-tokens", "64"
PROMPT = [3 + 37 * n % 250 for n in range(90)]


@contextmanager
def checkpoint(family, **changes):
    with TemporaryDirectory() as folder:
        yield tiny.build_tiny(family, Path(folder), **changes)


def ask(server, prompt=PROMPT, **fields):
    asked = {"max_tokens": 24, "seed": 1, "logprobs": 0, "ignore_eos": True} | fields
    return server.complete(prompt, return_token_ids=True, **asked)


def accuracy(folder, reply):
    """Of a reply's logprobs, against transformers on the CPU."""
    [choice] = reply["choices"]
    tokens = torch.tensor([*choice["prompt_token_ids"], *choice["token_ids"]])
    with torch.inference_mode():
        logits = AutoModelForCausalLM.from_pretrained(folder)(tokens[None, :-1]).logits[0]
    found = torch.tensor(choice["logprobs"]["token_logprobs"])
    true = logits.log_softmax(1).gather(1, tokens[1:, None])[-len(found) :, 0]
    worst = float((found - true).abs().max())
    assert worst < WORST_IN_FLOAT32, worst
    return f"logprob error {worst:.1e} at worst"


@contextmanager
def two_ranks(folder, *more):
    """With one GPU they are two nodes, which NCCL takes for two machines and joins by sockets."""
    flags = *FLAGS, "--tensor-parallel-size", "2"
    with ExitStack() as stack:
        if torch.cuda.device_count() < 2:
            flags += "--nnodes", "2", "--master-port", str(free_port())
            command = [sys.executable, "-m", "host", "serve", folder, *flags, *more]
            environment = os.environ | {"NCCL_HOSTID": "second"}
            command += ["--node-rank", "1", "--log-level", "warning"]
            stack.callback(subprocess.Popen(command, env=environment).terminate)
        yield stack.enter_context(Server(folder, *flags, *more))


def ranks(device, family):
    with checkpoint(family) as folder, two_ranks(folder) as server:
        found = accuracy(folder, ask(server))
        assert not server.complaints, server.log  # Such as that it has no graphs.
        assert server.stop() == 0, server.log
    return found


def offloaded(device, family):
    """The third prompt's steps replay the graphs that the others have used, with other rows."""
    plugin, prompts = ("--plugins", "ple_offload"), [PROMPT, [5], PROMPT[:40:-1]]
    with checkpoint(family) as folder:
        with Server(folder, *FLAGS, *plugin) as server:
            replies = [ask(server, prompt) for prompt in prompts]
            assert server.metric("ple_rows_total") and not server.complaints, server.log
        with Server(folder, *FLAGS) as server:
            held = [ask(server, prompt) for prompt in prompts]
        assert [one["choices"] for one in replies] == [one["choices"] for one in held]
        return f"the bits of a run without it, and {accuracy(folder, replies[-1])}"


def stalled(device):
    flags = "--plugins", "ple_offload", "--ple-fault", "gather:stall:9", "--ple-step-timeout", "3"
    with checkpoint("gemma4") as folder, Server(folder, *FLAGS, *flags) as server:
        began, asked = time.monotonic(), {"prompt": [5], "max_tokens": 30, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=asked).status_code >= 500
        assert server.process.wait(60) == 1 and "--ple-step-timeout" in server.log, server.log
    return f"the server exited with an error after {time.monotonic() - began:.0f} s"


def disaggregated(device, family):
    """Each server prefills for the other, and fails a request whose KV it cannot get."""
    port = free_port(run=2)
    channels = [f"127.0.0.1:{port + n}" for n in range(2)]
    flags = "--plugins=kv_nixl", "--kv-load-failure-policy=fail", "--nixl-peers", ",".join(channels)
    with (
        checkpoint(family) as folder,
        Server(folder, *FLAGS, *flags, "--nixl-side-channel", channels[0]) as one,
        two_ranks(folder, *flags, "--nixl-side-channel", channels[1]) as two,
    ):
        found = []
        for prefill, decode, prompt in (one, two, PROMPT), (two, one, PROMPT[::-1]):
            held = ask(prefill, prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
            reply = ask(decode, prompt, kv_transfer_params=held["kv_transfer_params"])
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) - 1
            found.append(accuracy(folder, reply))
    return "from one rank to two, {}; from two to one, {}".format(*found)


class Extension:
    def where(self):
        return str(torch.empty(1, device="cuda").device)

    def read(self, name):
        return self.model_runner.model.get_parameter(name).tolist()

    def double(self, name):
        model = self.model_runner.model
        model.load_weights({name: 2 * model.get_parameter(name).cuda()})


def extended(device):
    """An update reaches the graphs, and can be read back."""
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    flags = "--plugins=worker_ext", "--admin", f"--worker-extension-cls={__name__}.Extension"
    with checkpoint("qwen3_moe") as folder, Server(folder, *FLAGS, *flags) as server:

        def call(method, *args):
            reply = server.http.post("/collective_rpc", json={"method": method, "args": args})
            assert reply.is_success, reply.text
            return reply.json()["results"][0]

        tensors, before = load_file(folder / "model.safetensors"), ask(server)
        assert call("where") == str(device) and call("read", name) == tensors[name].tolist()
        call("double", name)
        tensors[name] = 2 * tensors[name]
        assert call("read", name) == tensors[name].tolist()
        after = ask(server)
        assert after["choices"] != before["choices"]
        (folder / "model.safetensors").write_bytes(save(tensors))
        return accuracy(folder, after)


CHECKS = {
    **{
        f"{one} with kv_nixl": partial(disaggregated, family=one)
        for one in ("llama", "qwen3_5")
        if find_spec("nixl")
    },
    "with worker_ext": extended,
    **{
        f"{one} on two ranks": partial(ranks, family=one)
        for one in ("qwen3_moe", "qwen3_5", "qwen4_exp")
    },
    **{
        f"{one} with ple_offload": partial(offloaded, family=one) for one in ("gemma4", "qwen4_exp")
    },
    "with a stalled ple_offload": stalled,
}
