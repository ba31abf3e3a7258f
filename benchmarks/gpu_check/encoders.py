"""The operations that only encoders use, against the reference."""

from functools import partial
from itertools import accumulate

import torch

from gpu_check.compare import REFERENCE, TOLERANCE, compare
from hookspecs.ops import LayerNorm, PagedBatch


def packed(lengths, device="cpu"):
    """An encoder's batch."""
    firsts = accumulate(lengths, initial=0)
    chunks = [[first, length, 0, 0] for first, length in zip(firsts, lengths, strict=False)]
    nothing = torch.empty(0, dtype=torch.int32, device=device)
    return PagedBatch(nothing, torch.tensor(chunks, dtype=torch.int32, device=device), nothing)


def layer_norm(ops):
    torch.manual_seed(0)
    pairs = []
    for rows, width in (1, 1024), (9, 37):
        x, (weight, bias) = torch.randn(rows, width) + 5, torch.randn(2, width)
        there = LayerNorm(weight.to(ops.device), bias.to(ops.device), 1e-5)
        expected = REFERENCE.layer_norm(x, LayerNorm(weight, bias, 1e-5))
        pairs.append((ops.layer_norm(x.to(ops.device), there), expected))
    return compare(pairs)


def attention(ops, dtype, heads, dim, lengths, biased):
    torch.manual_seed(0)
    qkv = torch.randn(sum(lengths), 3 * heads * dim + 5)
    bias = torch.randn(heads, 2 * max(lengths) + 1) if biased else None
    before, ops.dtype = ops.dtype, dtype
    ours = ops.encoder_attention(
        qkv.to(ops.device)[:, 5:],
        heads,
        packed(lengths, ops.device),
        bias.to(ops.device) if biased else None,
    )
    ops.dtype = before
    expected = REFERENCE.encoder_attention(qkv[:, 5:], heads, packed(lengths), bias)
    return compare([(ours, expected)], dtype)


CHECKS = {
    "layer norm": layer_norm,
    "encoder attention": partial(
        attention, dtype=torch.float16, heads=1, dim=64, lengths=[70, 1, 9], biased=False
    ),
    "encoder attention, biased": partial(
        attention, dtype=torch.float32, heads=2, dim=24, lengths=[3, 16, 19], biased=True
    ),
}
GPU_CHECKS = {
    f"encoder attention, long in {dtype}": partial(
        attention, dtype=dtype, heads=12, dim=64, lengths=[512, 1, 300] + [5] * 70, biased=True
    )
    for dtype in TOLERANCE
}
