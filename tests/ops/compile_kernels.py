"""Compiles what the back end launches, for a GPU that is not there, and prints it as JSON.

It needs a process of its own, since Triton chooses between compiling and interpreting on import.
"""

import json
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpu_check.matmuls import factor_table
from gpu_check.quantized import random_matrix
from hookspecs.ops import (
    AttentionLayer,
    Convolution,
    DeltaLayer,
    IndexerLayer,
    LayerNorm,
    Norm,
    PagedBatch,
)
from host.ops.device import CPU
from host.ops.gpu import TritonOps
from host.ops.interface import Sampling

# Rows and chunks. Triton would specialise on a number that is 1, or a multiple of 16.
BATCHES = [(1, 1), (16, 16), (3, 3), (256, 256), (2, 1), (48, 16), (1001, 7)]


def layer(ops, dtype, heads, kv_heads, dim, normed=False, sparse=False):
    norm = Norm(torch.empty(dim), 1e-6) if normed else None
    block = ops.kv_block(2, kv_heads, dim, dtype)
    cache = torch.empty(1, *block.shape, dtype=dtype)
    for index, (rows, chunks) in enumerate(BATCHES):
        rope, window = torch.empty(1, dim), [None, 1, 17][index % 3]
        attention = AttentionLayer(index % 2, heads, dim, rope, window, norm and (norm, norm), norm)
        batch = PagedBatch(cache, torch.empty(chunks, 4).int(), torch.empty(rows).int())
        visible = torch.empty(rows, chunks).int() if sparse else None
        ops.attention(torch.empty(rows, (heads + 2 * kv_heads) * dim), attention, batch, visible)


def row_kernels(ops):
    norm, gated = (
        Norm(torch.empty(4096), 1e-6),
        ops.linear(4096, [16, 16], torch.bfloat16, gate="silu"),
    )
    gated.load(0, torch.zeros(16, 4096))
    for rows, _ in BATCHES:
        x = torch.empty(rows, 4096)
        gated(x, norm)
        ops.add_normalized(x, x, norm, torch.empty(1))
        for kind in "gelu", "tanh", "sigmoid", "gelu_erf":
            ops.activate(x, kind)
        ops.add_to_streams(x, ops.blend_streams(x, x, 4), x[:, :4])
        ops.match_streams(x, x, 4)
        logits = torch.empty(min(rows, 16), 151_936)
        ops.sample(ops.log_softmax(logits), [Sampling(1, 0, 0, 1, 0)] * len(logits))


def matmuls(ops, forms):
    """Packed layers, and experts that are plain and packed."""
    layers = [ops.linear(1024, [128], None) for _ in forms]
    for layer, form in zip(layers, forms, strict=True):
        layer.load(0, random_matrix(form, 128, 1024))
    mixtures = [ops.experts(8, 1024, 1024, dtype, "silu") for dtype in (torch.bfloat16, None)]
    for experts, weight in zip(
        mixtures, [torch.zeros(1024, 1024), random_matrix(forms[0], 1024, 1024)], strict=True
    ):
        for expert in range(8):
            for part in range(2):
                experts.gate_up[expert].load(part, weight)
            experts.down[expert].load(0, weight)
    for rows, _ in BATCHES:
        x = torch.empty(rows, 1024)
        for layer in layers:
            layer(x)
        for experts in mixtures:
            experts(x, ops.route(x[:, :8], 2, True))


def low_rank(ops):
    for rank, (rows, _) in enumerate(BATCHES, 14):
        pair = torch.zeros(rank, 4096).half(), torch.zeros(1024, rank).half()
        table = factor_table(ops, {(rank, 1): pair}, [4096, 1024])
        ops.low_rank(torch.empty(rows, 4096), None, table, torch.empty(rows).int())


def hybrid(ops):
    norm, cache, heads = Norm(torch.empty(128), 1e-6), torch.empty(1, 2**20), torch.empty(32)
    indexer = IndexerLayer(0, torch.empty(8192, 64), (norm, norm), 4, 512)
    for rows, chunks in BATCHES:
        x, tables = torch.empty(rows, 8192), (torch.empty(chunks, 4).int(), torch.empty(rows).int())
        batch = PagedBatch(cache, *tables, torch.empty(rows).int())
        ops.convolve(x, Convolution(0, torch.empty(4, 8192), 1), batch)
        ops.delta_rule(x, x, DeltaLayer(0, 16, 128, heads, heads, norm, "silu"), batch)
        ops.pick_positions(x[:, :640], indexer, PagedBatch(torch.empty(1, 1, 32, 128), *tables))


def encoder(ops):
    for rows, chunks in BATCHES:
        qkv, batch = (
            torch.empty(rows, 3 * 768),
            PagedBatch(None, torch.empty(chunks, 4).int(), None),
        )
        ops.layer_norm(qkv, LayerNorm(qkv[0], qkv[0], 1e-12))
        for ops.dtype, bias in (torch.float32, torch.empty(12, 1023)), (torch.bfloat16, None):
            ops.encoder_attention(qkv, 12, batch, bias)


def main():
    ops, compiled, run = TritonOps(CPU), {}, triton.JITFunction.run
    ops.policy.programs = 264

    def compile_only(self, *arguments, warmup, **keywords):
        kernel = run(self, *arguments, warmup=True, **keywords)
        assert kernel.asm["cubin"]
        compiled[kernel.hash] = kernel.metadata.target.arch, kernel.name, kernel.metadata.shared

    triton.JITFunction.run = compile_only
    for capability in 80, 90:
        driver = SimpleNamespace(
            get_current_target=partial(GPUTarget, "cuda", capability, 32),
            get_current_device=partial(int, capability),  # Triton keeps a target for each device.
            get_current_stream=lambda _: 0,
        )
        triton.runtime.driver.set_active(driver)
        row_kernels(ops)
        hybrid(ops)
        low_rank(ops)
        encoder(ops)
        matmuls(ops, ["zeros", "float8", "table" if capability == 80 else "two levels"])
        layer(ops, torch.bfloat16, 32, 8, 128)
        if capability == 80:  # It has less shared memory, so it takes the widest heads.
            layer(ops, torch.float16, 8, 1, 512, normed=True, sparse=True)
        else:
            layer(ops, torch.float32, 3, 1, 24, normed=True, sparse=True)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main()
