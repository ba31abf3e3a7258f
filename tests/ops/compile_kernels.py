"""Compiles what the back end launches, for a GPU that is not there, and prints it as JSON.

It needs a process of its own, since Triton chooses between compiling and interpreting on import.
"""

import json
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hookspecs.ops import AttentionLayer, Norm, PagedBatch
from host.ops.device import CPU
from host.ops.gpu import TritonOps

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
    norm = Norm(torch.empty(4096), 1e-6)
    for rows, _ in BATCHES:
        x = torch.empty(rows, 4096)
        ops.linear(4096, [16, 16], torch.bfloat16, gate="silu")(x, norm)
        ops.add_normalized(x, x, norm, torch.empty(1))
        for kind in "gelu", "tanh", "sigmoid":
            ops.activate(x, kind)


def main():
    ops, compiled, run = TritonOps(CPU), {}, triton.JITFunction.run
    ops.programs = 264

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
        layer(ops, torch.bfloat16, 32, 8, 128)
        if capability == 80:  # It has less shared memory, so it takes the widest heads.
            layer(ops, torch.float16, 8, 1, 512, normed=True, sparse=True)
        else:
            layer(ops, torch.float32, 3, 1, 24, normed=True, sparse=True)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main()
