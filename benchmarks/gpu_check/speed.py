"""The engine's speed, as a share of what the device itself does in the same round."""

import time
from statistics import median
from typing import NamedTuple

import torch
import transformers

from gpu_check.engine import Engine
from host.ops.device import CPU, synchronize


class Load(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int
    streams: int
    prompt: int
    steps: int
    prefill: int
    probe: int
    """The side of the matrices that measure the device."""
    rounds: int

    @property
    def config(self):
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": 8192,
        }

    @property
    def kv_width(self):
        return 2 * self.kv_heads * self.width // self.heads

    @property
    def layer_weights(self):
        return self.layers * self.width * (2 * self.width + self.kv_width + 3 * self.inner)

    def decode_bytes(self, streams):
        """What a step must read: every matrix but the token table, and the streams' KV."""
        kv = streams * (self.prompt + self.steps / 2) * self.layers * self.kv_width
        return 2 * (self.layer_weights + self.vocab * self.width + kv)

    @property
    def prefill_operations(self):
        """Of the matmuls, and of the causal half of attention."""
        skipped = self.width * (self.width + 3 * self.inner)  # Of the last layer, after attention.
        weights = self.layer_weights - skipped
        return 2 * self.prefill * (weights + self.layers * self.prefill * self.width)


FULL = Load(32, 4096, 14336, 32, 8, 128_256, 64, 128, 128, 4096, 8192, 3)  # Llama-3-8B's shape.
TINY = Load(1, 32, 64, 1, 1, 100, 2, 2, 1, 4, 64, 1)


def seconds(device, work, repeats=1):
    synchronize(device)
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize(device)
    return (time.perf_counter() - began) / repeats


def decode_seconds(engine, load, streams):
    """Of one step, once every stream has its first token."""
    length = load.steps + streams + 2
    tickets = [
        engine.add(engine.prompt(load.prompt, seed), max_tokens=length, temperature=0)
        for seed in range(streams)
    ]
    while engine.core.scheduler.prefills:
        engine.step()
    engine.step()
    began = time.perf_counter()  # A step is in flight both now and at the end.
    tokens = sum(len(engine.step()) for _ in range(load.steps))
    taken = time.perf_counter() - began
    assert tokens == streams * load.steps
    engine.finish(tickets)
    return taken / load.steps


def measure(device, load):
    with device:
        settings = transformers.AutoConfig.for_model(**load.config, eos_token_id=None)
        peer = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    matrix = torch.randn(load.probe, load.probe, dtype=torch.bfloat16, device=device)
    source, target = matrix.repeat(8, 1), matrix.repeat(8, 1)
    options = {"max_num_seqs": load.streams, "max_num_batched_tokens": load.prefill}
    if device == CPU:  # On a GPU, the pool's own sizing is part of the check.
        options["kv_cache_tokens"] = 256
    engine = Engine(
        load.config, device=device.type, ops="triton", enable_prefix_caching=False, **options
    )

    def request(length, new_tokens):
        engine.finish([engine.add(engine.prompt(length), max_tokens=new_tokens, temperature=0)])

    def peer_request():
        ids = torch.tensor([engine.prompt(load.prompt)]).to(device)
        out = peer.generate(ids, max_new_tokens=load.steps, do_sample=False)
        assert out.shape[1] == load.prompt + load.steps

    def one_round():
        bandwidth = 2 * source.nbytes / seconds(device, lambda: target.copy_(source), 20)
        rate = 2 * load.probe**3 / seconds(device, lambda: matrix @ matrix, 20)
        one, many = (
            load.decode_bytes(streams) / decode_seconds(engine, load, streams) / bandwidth
            for streams in (1, load.streams)
        )
        prefill = load.prefill_operations / seconds(device, lambda: request(load.prefill, 1))
        lead = seconds(device, peer_request) / seconds(
            device, lambda: request(load.prompt, load.steps)
        )
        return bandwidth / 1e12, rate / 1e12, one, many, prefill / rate, lead

    _, *rounds = (one_round() for _ in range(1 + load.rounds))  # The first warms both up.
    rows = [
        ("memory bandwidth, TB/s", None),
        ("bfloat16 matmul, TFLOP/s", None),
        ("1 stream, share of the bandwidth", 0.75),
        (f"{load.streams} streams, share of the bandwidth", 0.65),
        (f"prefill of {load.prefill}, share of the matmul rate", 0.55),
        ("1 stream, times transformers' generate", 3),
    ]
    lines = [f"KV for {engine.worker.config.kv_cache_tokens} tokens; median (least to most)"]
    for (name, goal), values in zip(rows, zip(*rounds, strict=True), strict=True):
        middle = median(values)
        verdict = f", target {goal}: {'met' if middle >= goal else 'MISSED'}" if goal else ""
        lines.append(f"{name}: {middle:.3g} ({min(values):.3g} to {max(values):.3g}){verdict}")
    return "\n        ".join(lines)
