"""Each operation against the reference. A check takes a back end, and says what it found."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch

from gpu_check.compare import REFERENCE, TOLERANCE, compare, moved
from hookspecs.models import RopeParameters
from hookspecs.ops import BLOCK_TOKENS, AttentionLayer, IndexerLayer, Norm, PagedBatch
from host.models.rope import rope_table
from host.ops.interface import Sampling
from host.ops.reference import ACTIVATIONS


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


def streams(ops):
    torch.manual_seed(0)
    pairs = []
    for rows, count, width in (3, 4, 1100), (70, 2, 24):
        (x, gates), update = torch.randn(2, rows, count * width), torch.randn(rows, width)
        results = []
        for each in ops, REFERENCE:
            own, there = x.to(each.device, copy=True), gates.to(each.device)
            results.append(
                [each.blend_streams(own, there, count), each.match_streams(own, there, count), own]
            )
            each.add_to_streams(own, update.to(each.device), there[:, 1 : 1 + count])
        pairs += zip(*results, strict=True)
    return compare(pairs)


# In each step, the tokens that each sequence adds: prefill, mixed, decode, and one long context.
STEPS = [(37, 1, 0), (1, 9, 31), (1, 1, 1), (30, 0, 0), (1, 0, 0)]
LONG = [(2100, 1), (1, 300), (1, 1), (5, 0), (1, 0)]  # Too slow for the interpreter.
CROWD = [(2,) + (1,) * 65]  # More chunks than one round of a search takes.


def attention(
    ops,
    dtype,
    heads,
    kv_heads,
    dim,
    turned=0,
    normed=False,
    sparse=False,
    sunk=False,
    media=False,
    steps=STEPS,
    skipped=0,
    **more,
):
    """Through shuffled blocks that are full of NaN, and then again as a layer that shares KV.

    On the back end's side, so many blocks are `skipped`, for offsets that do not fit 32 bits.
    With `media`, a chunk's rows see each other in runs of 30, and RoPE goes by row.
    """
    torch.manual_seed(0)
    weights = [Norm(1 + torch.randn(dim) / 4, 1e-6) if normed else None for _ in range(3)]
    counts = [math.ceil(sum(tokens) / BLOCK_TOKENS) for tokens in zip(*steps, strict=True)]
    block_ids, tables = torch.randperm(sum(counts)).int(), [0, *accumulate(counts)]
    sides, sinks = [], 2 * torch.randn(heads) if sunk else None
    for each in ops, REFERENCE:
        q, k, v = (moved(norm, each) for norm in weights)
        rope = rope_table(RopeParameters(), 1e4, turned, 4096, each.device) if turned else None
        layer = AttentionLayer(1, heads, dim, rope, qk_norms=q and (q, k), v_norm=v, **more)
        layer = (
            replace(layer, rope=rope[: max(map(sum, steps))], rope_by_row=True) if media else layer
        )
        layer = replace(layer, sinks=sinks.to(each.device)) if sunk else layer
        block = each.kv_block(2, kv_heads, dim, dtype)
        first = skipped if each is ops else 0
        shape = first + sum(counts), *block.shape
        cache = torch.full(shape, torch.nan, dtype=block.dtype, device=each.device)
        sides.append((each, layer, cache, (block_ids + first).to(each.device)))

    pairs, done = [], [0] * len(counts)
    for step in steps:
        rows = [0, *accumulate(step)]
        chunks = [(rows[i], n, done[i], tables[i]) for i, n in enumerate(step) if n]
        for first, before in zip(tables, done, strict=False):  # Free what has left the window.
            passed = max(before + 1 - more.get("window", math.inf), 0) // BLOCK_TOKENS
            for _, _, cache, ids in sides:
                cache[ids[first : first + passed]] = torch.nan
        done = [before + n for before, n in zip(done, step, strict=True)]
        wider = torch.randn(sum(step), 16 + (heads + 2 * kv_heads) * dim)
        words = torch.randint(-(2**31), 2**31, (sum(step), max(counts))).int() | 1
        ahead = torch.tensor([min(29 - at % 30, n - 1 - at) for n in step for at in range(n)]).int()
        for shared in [False, True] if steps[1:] and step is steps[-1] else [False]:
            pairs.append([])
            for each, layer, cache, ids in sides:
                there = partial(torch.Tensor.to, device=each.device)
                batch = PagedBatch(cache, there(torch.tensor(chunks).int()), ids)
                batch = replace(batch, ahead=there(ahead)) if media else batch
                qkv = there(wider)[:, 16 : 16 + heads * dim if shared else None]
                visible = there(words) if sparse else None
                pairs[-1].append(each.attention(qkv, replace(layer, shared=shared), batch, visible))
    return compare(pairs, dtype)


def indexer(ops, heads=2, dim=24, group=3, budget=4, steps=((34, 1), (1, 2), (1, 1))):
    """With two heads many scores are zero, so the rule for ties matters."""
    torch.manual_seed(0)
    norms = [Norm(1 + torch.randn(dim) / 4, 1e-6) for _ in range(2)]
    counts = [math.ceil(sum(tokens) / BLOCK_TOKENS) for tokens in zip(*steps, strict=True)]
    block_ids, tables = torch.randperm(sum(counts)).int(), [0, *accumulate(counts)]
    caches = [
        torch.full((sum(counts), 2, BLOCK_TOKENS, dim), torch.nan, device=each.device)
        for each in (ops, REFERENCE)
    ]
    done, rows, wrong = [0] * len(counts), 0, 0
    for step in steps:
        firsts = [0, *accumulate(step)]
        chunks = torch.tensor([(firsts[i], n, done[i], tables[i]) for i, n in enumerate(step) if n])
        positions = torch.cat([torch.arange(at, at + n) for at, n in zip(done, step, strict=True)])
        done = [before + n for before, n in zip(done, step, strict=True)]
        wider, seen = torch.randn(sum(step), 16 + (heads + 1) * dim), []
        for each, cache in zip((ops, REFERENCE), caches, strict=True):
            rope = rope_table(RopeParameters(), 1e4, dim // 2, 8192, each.device)
            layer = IndexerLayer(1, rope, tuple(moved(one, each) for one in norms), group, budget)
            batch = PagedBatch(cache, chunks.int().to(each.device), block_ids.to(each.device))
            words = each.pick_positions(wider.to(each.device)[:, 16:], layer, batch).cpu()
            bits = (words[:, :, None] >> torch.arange(32) & 1).flatten(1)[:, : positions.max() + 1]
            seen.append(bits * (torch.arange(bits.shape[1]) <= positions[:, None]))
        assert seen[0].sum(1).equal(seen[1].sum(1))
        rows, wrong = rows + len(positions), wrong + int((seen[0] != seen[1]).any(1).sum())
    # Among thousands of rows, a few have two scores at the edge that differ only by rounding.
    assert wrong <= rows // 1000, f"{wrong} of {rows} rows differ"
    return f"{rows - wrong} of {rows} rows pick the same positions"


def logprobs(ops):
    torch.manual_seed(0)
    logits = (8 * torch.randn(4, 9001)).round() / 4
    hows = [Sampling(1.0, 0, 7, 1, 0), Sampling(0.7, 0.05, 0, 1, 0), Sampling(1.3, 0, 900, 0.8, 0)]
    there, ours = logits.to(ops.device), ops.log_softmax(logits.to(ops.device))
    assert ops.least_kept(there[:3], hows).cpu().equal(REFERENCE.least_kept(logits[:3], hows))
    values, ids = ops.top(ours, 20)
    assert values.equal(ours.topk(20).values) and values.equal(ours.gather(1, ids.long()))
    return compare([(ours, REFERENCE.log_softmax(logits))])


def large_vocabulary(ops, vocab=151_937):
    """Here rounding may move a pick to a neighbour, so compare where its weight lies instead."""
    torch.manual_seed(0)
    kinds = [(1.0, 0, 0, 1), (0.8, 0, 0, 0.9), (1.2, 0, 50, 0.95), (1.0, 0.01, 0, 1)] * 4
    settings = [Sampling(*kind, float(torch.rand(1))) for kind in kinds]
    logits = 3 * torch.randn(len(kinds), vocab)
    picks, worst = ops.sample(logits.to(ops.device), settings).tolist(), 0
    edges = REFERENCE.least_kept(logits, settings)
    for row, how, edge, pick in zip(logits, settings, edges, picks, strict=True):
        odds = (row.double() / how.temperature).masked_fill(row < edge, -torch.inf).softmax(0)
        before = float(odds[:pick].sum())
        worst = max(worst, before - how.draw, how.draw - before - float(odds[pick]))
    assert worst < 1e-4, f"a pick lies {worst:.2g} from its draw"
    return f"each pick lies within {worst:.1e} of its draw"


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
    for batch in [kinds * 6, kinds[:1]]:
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
    "streams": streams,
    "attention, grouped": _attention(torch.bfloat16, 8, 2, 128, turned=128),
    "attention, window": _attention(torch.float32, 3, 1, 24, turned=24, window=20),
    "attention, sparse": _attention(torch.float16, 2, 1, 256, turned=64, normed=True, sparse=True),
    "attention, freed": _attention(torch.bfloat16, 2, 1, 32, window=4, skipped=3),
    "attention, wide": _attention(torch.bfloat16, 1, 1, 512, normed=True, scale=0.03, window=50),
    "attention, sinks": _attention(torch.float32, 4, 2, 16, sunk=True, window=40, steps=STEPS[:3]),
    "attention, media": _attention(torch.float32, 2, 1, 16, turned=16, media=True, window=40),
    "attention, crowded": _attention(torch.float32, 1, 1, 8, turned=4, steps=CROWD),
    "indexer": indexer,
    "sampling": sampling,
    "logprobs": logprobs,
}
GPU_CHECKS = {
    f"attention, long in {dtype}": _attention(dtype, 32, 8, 128, turned=128, steps=LONG)
    for dtype in TOLERANCE
} | {
    "indexer, long": partial(
        indexer, heads=4, dim=128, group=4, budget=40, steps=[*LONG, (3000, 0)]
    ),
    "attention, long and wide": _attention(
        torch.bfloat16, 16, 4, 256, turned=64, normed=True, steps=LONG
    ),
    "attention, far blocks": _attention(torch.bfloat16, 8, 2, 128, turned=128, skipped=70_000),
    "sampling, large vocabulary": large_vocabulary,
}
