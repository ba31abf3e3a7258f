"""The recurrent layers against the reference: their outputs, their states and their checkpoints."""

from functools import partial
from itertools import accumulate

import torch

from gpu_check.compare import REFERENCE, compare, moved
from hookspecs.ops import BLOCK_TOKENS, Convolution, DeltaLayer, Norm, PagedBatch

OFFSET = 16
# In each step, the tokens that each sequence adds. Chunks begin and end off the tiles' edges.
STEPS = [(35, 1, 0), (1, 3, 0), (1, 1, 1), (33, 0, 0)]
LONG = [(700, 1, 0), (1, 333, 64), (1, 1, 1), (90, 1, 1)]


def run(ops, floats, width, steps, work, alike=False, dtype=torch.float32):
    """`work` takes a back end, a slice of inputs and a batch. The blocks begin full of NaN."""
    torch.manual_seed(0)
    sequences = len(steps[0])
    blocks = sequences + sum(map(sum, steps)) // BLOCK_TOKENS + 3
    sides = [
        (each, torch.full((blocks, OFFSET + floats + 16), torch.nan, device=each.device))
        for each in (ops, REFERENCE)
    ]
    pairs, done, free = [], [0] * sequences, iter(range(sequences, blocks))
    for step in steps:
        firsts = [0, *accumulate(step)]
        chunks = [(firsts[i], n, done[i], i) for i, n in enumerate(step) if n]
        saves = [  # At the blocks' edges, and after each row of a chunk of three.
            next(free) if n == 3 or (start + at + 1) % BLOCK_TOKENS == 0 else -1
            for _, n, start, _ in chunks
            for at in range(n)
        ]
        done = [before + n for before, n in zip(done, step, strict=True)]
        x = torch.randn(sum(step), 16 + width)
        x = x[:1] + x / 100 if alike else x
        pairs.append([])
        for each, cache in sides:
            # A graph's padding is a chunk without rows.
            padding = [(sum(step), 0, 0, 0)] * (each is ops and len(chunks) + 1 < sum(step))
            lists = chunks + padding, range(sequences)[::-1], saves
            batch = PagedBatch(cache, *(torch.tensor(one).int().to(each.device) for one in lists))
            pairs[-1].append(work(each, x.to(each.device)[:, 16:], batch))
    ours, true = (cache.cpu() for _, cache in sides)
    assert ours.isnan().equal(true.isnan()), "other parts of the blocks were written"
    return compare([*pairs, (ours.nan_to_num(), true.nan_to_num())], dtype)


def convolution(ops, channels, taps, dilation, steps=STEPS, silu=True):
    weight = torch.randn(taps, channels, generator=torch.Generator().manual_seed(1))

    def work(each, x, batch):
        return each.convolve(x, Convolution(OFFSET, weight.to(each.device), dilation, silu), batch)

    return run(ops, (taps - 1) * dilation * channels, channels, steps, work)


def delta_rule(ops, key_heads, heads, key_dim, value_dim, dtype, steps=STEPS, alike=False):
    """Keys that are all `alike`, as a repeated token's are, make the chunked form hardest."""
    torch.manual_seed(1)
    ops.dtype = dtype
    rates = torch.linspace(-5, -4 if alike else 2, heads), torch.randn(heads)
    norm, channels = Norm(torch.randn(value_dim), 1e-6), 2 * key_heads * key_dim + heads * value_dim

    def work(each, x, batch):
        there = [one.to(each.device) for one in rates]
        layer = DeltaLayer(OFFSET, key_heads, key_dim, *there, moved(norm, each), "silu")
        return each.delta_rule(x[:, :channels], x[:, channels:], layer, batch)

    width = channels + heads * (value_dim + 2)
    return run(ops, heads * key_dim * value_dim, width, steps, work, alike, dtype)


SMALL = {"key_heads": 1, "heads": 2, "key_dim": 12, "value_dim": 40}
TYPES = torch.float32, torch.bfloat16
CHECKS = {
    "convolution": partial(convolution, channels=40, taps=4, dilation=3),
    "convolution, bare": partial(
        convolution, channels=8, taps=3, dilation=1, steps=[(3, 1), (1, 1)], silu=False
    ),
    **{f"delta rule in {one}": partial(delta_rule, **SMALL, dtype=one) for one in TYPES},
    **{
        f"delta rule in {one}, repeated keys": partial(
            delta_rule, **SMALL, dtype=one, steps=[(40,)], alike=True
        )
        for one in TYPES
    },
}
RELEASED = {"key_heads": 2, "heads": 4, "key_dim": 128, "value_dim": 128, "steps": LONG}
GPU_CHECKS = {
    "convolution, long": partial(convolution, channels=8200, taps=4, dilation=1, steps=LONG),
    **{f"delta rule in {one}, long": partial(delta_rule, **RELEASED, dtype=one) for one in TYPES},
}
