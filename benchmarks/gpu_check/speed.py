"""The engine's speed, beside what the device itself and transformers do in the same round."""

import math
import time
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
import transformers

from gpu_check import shapes
from gpu_check.engine import Engine
from gpu_check.quantized import random_matrix
from hookspecs.ops import BLOCK_TOKENS
from host.ops import select_ops
from host.ops.device import CPU, synchronize

GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95, "seed": 1}


class Load(NamedTuple):
    streams: int
    prompt: int
    steps: int
    prefill: int
    probe: int
    """The side of the matrices that measure the device."""
    rounds: int


FULL, TINY = Load(64, 128, 64, 4096, 8192, 3), Load(2, 2, 1, 4, 64, 1)
TARGETS = {
    "1 stream, share of the bandwidth": 0.75,
    "64 streams, share of the bandwidth": 0.65,
    "prefill of 4096, share of the matmul rate": 0.55,
    "1 stream, times transformers' generate": 3,
}
"""For the dense model, on an H100."""


class Work:
    """The least that a step must read and compute."""

    def __init__(self, engine, config):
        worker, self.config = engine.worker, config
        used = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
        self.weights = {
            name: math.prod(place.shape) * (used if ".experts." in name else 1)
            for name, place in worker._weights.places.items()
            if len(place.shape) == 2 and "embed_tokens" not in name
        }
        groups = worker.runner._model.state_groups
        self.block = {group.kind: group.block.nbytes for group in groups}

    def decode_bytes(self, streams, context):
        """A recurrent state is written too. With experts, it holds only for one stream."""
        state = context / BLOCK_TOKENS * self.block["attention"] + 2 * self.block.get(
            "recurrent", 0
        )
        return 2 * sum(self.weights.values()) + streams * state

    def prefill_operations(self, tokens):
        """Of the matmuls and of the causal half of attention, less what a model may skip."""
        last = f"layers.{self.config['num_hidden_layers'] - 1}."
        skipped = "lm_head", f"{last}mlp", f"{last}self_attn.o_proj"
        weights = sum(n for name, n in self.weights.items() if not any(s in name for s in skipped))
        attending = sum(".k_proj" in name for name in self.weights)
        width = self.config["num_attention_heads"] * self.config["head_dim"]
        return 2 * tokens * (weights + attending * tokens * width)


def seconds(device, work, repeats=1):
    synchronize(device)
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize(device)
    return (time.perf_counter() - began) / repeats


def decode_seconds(engine, load, streams, sampling):
    """Of one step, once every stream has its first token."""
    length = load.steps + streams + 2
    tickets = [
        engine.add(engine.prompt(load.prompt, seed), max_tokens=length, **sampling)
        for seed in range(streams)
    ]
    while engine.core.scheduler.prefills:
        engine.step()
    engine.step()
    began = time.perf_counter()  # With overlap, a step is in flight both now and at the end.
    tokens = sum(len(engine.step()) for _ in range(load.steps))
    taken = time.perf_counter() - began
    assert tokens == streams * load.steps
    for ticket in tickets:
        engine.core.abort(ticket)
    engine.step()
    return taken / load.steps


def summary(rounds, targets):
    """The first round only warms up."""
    lines = [f"median (least to most) of {len(rounds) - 1} rounds"]
    for name in rounds[0]:
        middle = median(values := [one[name] for one in rounds[1:]])
        goal = targets.get(name)
        verdict = f", target {goal}: {'met' if middle >= goal else 'MISSED'}" if goal else ""
        lines.append(f"{name}: {middle:.3g} ({min(values):.3g} to {max(values):.3g}){verdict}")
    return "\n        ".join(lines)


def measure(device, config, load=FULL, targets=None, with_peer=True, **options):
    if with_peer:
        with device:
            settings = transformers.AutoConfig.for_model(**config, eos_token_id=None)
            peer = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    matrix = torch.randn(load.probe, load.probe, dtype=torch.bfloat16, device=device)
    source, target = matrix.repeat(8, 1), matrix.repeat(8, 1)
    if device == CPU:  # On a GPU, the pool's own sizing is part of the check.
        options["kv_cache_tokens"] = 256
    engine = Engine(config, device=device.type, ops="triton", max_num_seqs=load.streams, **options)
    work, context = Work(engine, config), load.prompt + load.steps / 2

    def request(length, new_tokens):
        engine.core.cache.forget_prefixes()
        engine.finish([engine.add(engine.prompt(length), max_tokens=new_tokens, **GREEDY)])

    def peer_request():
        ids = torch.tensor([engine.prompt(load.prompt)]).to(device)
        out = peer.eval().generate(ids, max_new_tokens=load.steps, do_sample=False)
        assert out.shape[1] == load.prompt + load.steps

    def one_round():
        bandwidth = 2 * source.nbytes / seconds(device, lambda: target.copy_(source), 20)
        rate = 2 * load.probe**3 / seconds(device, lambda: matrix @ matrix, 20)
        found = {
            "memory bandwidth, TB/s": bandwidth / 1e12,
            "bfloat16 matmul, TFLOP/s": rate / 1e12,
        }
        for streams in 1, load.streams:
            name = f"{streams} stream{'s' * (streams > 1)}"
            step = decode_seconds(engine, load, streams, GREEDY)
            found[f"{name}, greedy, ms a step"] = 1e3 * step
            found[f"{name}, top-p, ms a step"] = 1e3 * decode_seconds(
                engine, load, streams, SAMPLED
            )
            if streams == 1 or "num_experts" not in config:
                share = work.decode_bytes(streams, context) / step / bandwidth
                found[f"{name}, share of the bandwidth"] = share
        for length in load.prompt, load.prefill:
            found[f"prefill of {length}, ms"] = 1e3 * (
                taken := seconds(device, partial(request, length, 1))
            )
        share = work.prefill_operations(load.prefill) / taken / rate
        found[f"prefill of {load.prefill}, share of the matmul rate"] = share
        if with_peer:
            ours = seconds(device, lambda: request(load.prompt, load.steps))
            found["1 stream, times transformers' generate"] = seconds(device, peer_request) / ours
        return found

    return summary([one_round() for _ in range(1 + load.rounds)], targets or {})


def packed(device, outputs=14336, inputs=4096, copies=8):
    """A graph runs copies of a layer in turn, so that none stays in the L2 cache."""
    ops, layers = select_ops("triton", 8, device), {}
    forms = {"4 bits, as AWQ": "zeros", "4 bits, as Q4_K": "two levels", "FP8": "float8"}
    weights = {name: random_matrix(form, outputs, inputs) for name, form in forms.items()}
    for name, weight in ({"bfloat16": torch.randn(outputs, inputs).bfloat16()} | weights).items():
        layers[name] = [ops.linear(inputs, [outputs], None) for _ in range(copies)]
        for layer in layers[name]:
            layer.load(0, weight)
    inputs_of = {
        rows: torch.randn(rows, inputs, device=device).bfloat16() for rows in (1, 64, 4096)
    }
    graphs = {
        (name, rows): ops.capture(lambda own=own, x=x: [layer(x) for layer in own][-1])
        for name, own in layers.items()
        for rows, x in inputs_of.items()
    }

    def one_round():
        taken = {key: seconds(device, graph, 10) for key, graph in graphs.items()}
        return {
            f"{name}, {rows} rows, times bfloat16's speed": taken["bfloat16", rows]
            / taken[name, rows]
            for name, rows in graphs
            if name in forms
        }

    return summary([one_round() for _ in range(1 + FULL.rounds)], {})


CHECKS = {
    "dense": partial(measure, config=shapes.DENSE, targets=TARGETS),
    "MoE": partial(measure, config=shapes.MOE),
    "hybrid": partial(measure, config=shapes.HYBRID),
    "dense, batch-invariant": partial(
        measure, config=shapes.DENSE, with_peer=False, batch_invariant=True
    ),
    "of packed matrices": packed,
}
TINY_CHECKS = {"toy": partial(measure, config=shapes.TOY, load=TINY)}
