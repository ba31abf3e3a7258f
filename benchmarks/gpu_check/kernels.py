"""Each operation against the reference. A check takes a back end, and says what it found."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch

from hookspecs.models import RopeParameters
from hookspecs.ops import BLOCK_TOKENS, AttentionLayer, Norm, PagedBatch
from host.models.rope import rope_table
from host.ops.interface import Sampling
from host.ops.reference import ACTIVATIONS, ReferenceOps

REFERENCE = ReferenceOps()
# Of the largest value: a few roundings to the type, or for float32 of sums in another order.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def compare(pairs, dtype=torch.float32):
    errors = [(ours.cpu().float() - true).abs().max() / true.abs().max() for ours, true in pairs]
    worst = float(torch.stack(errors).max())
    assert worst < TOLERANCE[dtype], f"the relative error is {worst:.2g}"
    return f"relative error {worst:.1e}"


def moved(norm, ops):
    return norm and replace(norm, weight=norm.weight.to(ops.device))


def norms(ops):
    torch.manual_seed(0)
    pairs = []
    for rows, width, streams, parts in (1, 4096, 1, 1), (70, 24, 3, 2), (3, 576, 1, 1):
        norm = Norm(torch.randn(streams * width), 1e-5, streams)
        x, residual = torch.randn(2, rows, parts * streams * width)
        own, scale = residual.to(ops.device, copy=True), torch.tensor([0.7])
        pairs.append(
            (ops.normalize(x.to(ops.device), moved(norm, ops)), REFERENCE.normalize(x, norm))
        )
        for factor in None, scale:
            there = None if factor is None else factor.to(ops.device)
            ops.add_normalized(own, x.to(ops.device), moved(norm, ops), there)
            REFERENCE.add_normalized(residual, x, norm, factor)
        pairs.append((own, residual))
    return compare(pairs)


def activations(ops):
    torch.manual_seed(0)
    pairs = []
    for kind in ACTIVATIONS:
        for rows, width, multiplied in (2, 2500, True), (300, 7, False):
            x = 3 * torch.randn(rows, 2 * width + 1)
            both = [
                each.activate(y[:, 1 : width + 1], kind, 0.5, y[:, -width:] if multiplied else None)
                for each, y in [(ops, x.to(ops.device)), (REFERENCE, x)]
            ]
            pairs.append(both)
    return compare(pairs)


def linear(ops, dtype):
    torch.manual_seed(0)
    pairs, x, norm = [], torch.randn(5, 96), Norm(torch.randn(96), 1e-6)
    for gate in "silu", "gelu", None:
        ours, true = (each.linear(96, [40, 40], dtype, gate=gate) for each in (ops, REFERENCE))
        for part in range(2):
            weight, bias = (torch.randn(40, 96) / 10).to(dtype), torch.randn(40)
            for layer in ours, true:
                layer.load(part, weight)
                layer.load_bias(part, bias)
        pairs.append((ours(x.to(ops.device), moved(norm, ops)), true(x, norm)))
    residual, ids = torch.ones(5, 80, device=ops.device), torch.tensor([79, 0, 0]).int()
    ours.add_to(residual, x.to(ops.device))
    pairs += [(residual, 1 + true(x)), (ours.rows(ids.to(ops.device)), true.rows(ids))]
    return compare(pairs, dtype)


# In each step, the tokens that each sequence adds: prefill, mixed, decode, and one long context.
STEPS = [(37, 1, 0), (1, 9, 31), (1, 1, 1), (30, 0, 0), (1, 0, 0)]
LONG = [(2100, 1), (1, 300), (1, 1), (5, 0), (1, 0)]  # Too slow for the interpreter.
CROWD = [(2,) + (1,) * 65]  # More chunks than one round of a search takes.


def attention(
    ops, dtype, heads, kv_heads, dim, turned=0, normed=False, sparse=False, steps=STEPS, **more
):
    """Through shuffled blocks that are full of NaN, and then again as a layer that shares KV."""
    torch.manual_seed(0)
    weights = [Norm(1 + torch.randn(dim) / 4, 1e-6) if normed else None for _ in range(3)]
    counts = [math.ceil(sum(tokens) / BLOCK_TOKENS) for tokens in zip(*steps, strict=True)]
    block_ids, tables = torch.randperm(sum(counts)).int(), [0, *accumulate(counts)]
    sides = []
    for each in ops, REFERENCE:
        q, k, v = (moved(norm, each) for norm in weights)
        rope = rope_table(RopeParameters(), 1e4, turned, 4096, each.device) if turned else None
        layer = AttentionLayer(1, heads, dim, rope, qk_norms=q and (q, k), v_norm=v, **more)
        block = each.kv_block(2, kv_heads, dim, dtype)
        cache = torch.full((sum(counts), *block.shape), torch.nan, dtype=block.dtype)
        sides.append((each, layer, cache.to(each.device)))

    pairs, done = [], [0] * len(counts)
    for step in steps:
        rows = [0, *accumulate(step)]
        chunks = [(rows[i], n, done[i], tables[i]) for i, n in enumerate(step) if n]
        done = [before + n for before, n in zip(done, step, strict=True)]
        wider = torch.randn(sum(step), 16 + (heads + 2 * kv_heads) * dim)
        words = torch.randint(-(2**31), 2**31, (sum(step), max(counts))).int() | 1
        for shared in [False, True] if steps[1:] and step is steps[-1] else [False]:
            pairs.append([])
            for each, layer, cache in sides:
                there = partial(torch.Tensor.to, device=each.device)
                batch = PagedBatch(cache, there(torch.tensor(chunks).int()), there(block_ids))
                qkv = there(wider)[:, 16 : 16 + heads * dim if shared else None]
                visible = there(words) if sparse else None
                pairs[-1].append(each.attention(qkv, replace(layer, shared=shared), batch, visible))
    return compare(pairs, dtype)


def sampling(ops):
    torch.manual_seed(0)
    kinds = [
        (0, 0, 5, 0.5),
        (1.0, 0, 0, 1),
        (0.7, 0.05, -1, 1),
        (1.5, 0, 7, 1),
        (1.0, 0, 3, 0.9),
        (1.0, 0.01, 2**31 - 1, 0.6),
        (2.0, 0, 0, 0),
    ]
    picks = 0
    for batch in [[kind] * 8 for kind in kinds] + [kinds[:5] * 8, kinds * 8]:
        settings = [Sampling(*kind, float(torch.rand(1))) for kind in batch]
        logits = (8 * torch.randn(len(batch), 300)).round() / 4  # With ties at the filters' edges.
        logits[:, 5], logits[-1] = -torch.inf, -torch.inf
        ours = ops.sample(logits.to(ops.device), settings).tolist()
        assert ours == REFERENCE.sample(logits, settings).tolist(), set(batch)
        picks += len(ours)
    return f"{picks} equal picks"


def _attention(dtype, heads, kv_heads, dim, **more):
    return partial(attention, dtype=dtype, heads=heads, kv_heads=kv_heads, dim=dim, **more)


CHECKS = {
    "norms": norms,
    "activations": activations,
    **{f"linear in {dtype}": partial(linear, dtype=dtype) for dtype in TOLERANCE},
    "attention, grouped": _attention(torch.bfloat16, 8, 2, 128, turned=128),
    "attention, window": _attention(torch.float32, 3, 1, 24, turned=24, window=20),
    "attention, sparse": _attention(torch.float16, 2, 1, 256, turned=64, normed=True, sparse=True),
    "attention, wide": _attention(torch.bfloat16, 1, 1, 512, normed=True, scale=0.03, window=50),
    "attention, crowded": _attention(torch.float32, 1, 1, 8, turned=4, steps=CROWD),
    "sampling": sampling,
}
GPU_CHECKS = {
    f"attention, long in {dtype}": _attention(dtype, 32, 8, 128, turned=128, steps=LONG)
    for dtype in TOLERANCE
}
