"""The kernels of the recurrent, sparse and expert layers in every build, against the reference."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hookspecs.models import RopeParameters
from hookspecs.ops import (
    BLOCK_TOKENS,
    AttentionLayer,
    Convolution,
    DeltaLayer,
    IndexerLayer,
    Norm,
    PagedBatch,
    Routes,
)
from host.models.rope import rope_table
from host.ops.reference import ReferenceOps

REFERENCE = ReferenceOps()
LONGEST = 160
few = settings(max_examples=20)
seeds = st.integers(0, 2**16)
lengths = st.lists(st.integers(1, 70) | st.just(LONGEST), min_size=1, max_size=3)
steps = st.integers(1, 40)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def norm_of(width, streams=1):
    return Norm(torch.randn(width * streams), 1e-5, streams)


def check_rows(ops, operation, *inputs):
    """It is close to the reference, and has the same bits for each row alone."""
    whole = operation(ops, *inputs)
    torch.testing.assert_close(whole, operation(REFERENCE, *inputs), atol=2e-5, rtol=2e-5)
    rows = zip(*(x.split(1) for x in inputs), strict=True)
    assert torch.equal(whole, torch.cat([operation(ops, *row) for row in rows]))


def feed(ops, operation, blocks, sequences, step):
    """Give it all sequences, `step` tokens at a time, with shuffled blocks that hold stale data."""
    each = math.ceil(LONGEST / BLOCK_TOKENS)
    block_ids = torch.randperm(each * len(sequences), dtype=torch.int32)
    caches = [torch.full((len(block_ids), *shape), torch.nan) for shape in blocks(ops)]
    outputs = [[] for _ in sequences]
    for start in range(0, max(map(len, sequences)), step):
        pieces = {i: x[start : start + step] for i, x in enumerate(sequences) if len(x) > start}
        sizes = [len(piece) for piece in pieces.values()]
        chunks = int32([[sum(sizes[:n]), sizes[n], start, each * i] for n, i in enumerate(pieces)])
        batches = [PagedBatch(cache, chunks, block_ids) for cache in caches]
        out = operation(ops, torch.cat(list(pieces.values())), *batches)
        for index, piece in zip(pieces, out.split(sizes), strict=True):
            outputs[index].append(piece)
    return torch.cat([piece for output in outputs for piece in output])


def check_state(ops, operation, blocks, sequences, step):
    """It is close to the reference, and has the same bits in chunks."""
    whole = feed(ops, operation, blocks, sequences, LONGEST)
    expected = feed(REFERENCE, operation, blocks, sequences, LONGEST)
    torch.testing.assert_close(whole, expected, atol=2e-4, rtol=2e-4)
    assert torch.equal(whole, feed(ops, operation, blocks, sequences, step))


def check_saves(ops, operation, blocks, x, start):
    """A checkpoint is the state of a pass that ends there, and changes no other bit."""
    edges = range(BLOCK_TOKENS, len(x) + 1, BLOCK_TOKENS)
    saved = {edge: block for block, edge in enumerate(edges, 2) if edge > start and block != 4}

    def run(end, saved):
        """A neighbour in block 1 goes first, so that rows are not positions."""
        cache, ids = torch.full((7, *blocks(ops)[0]), 7.0), int32([0, 1])
        operation(ops, x[:start], PagedBatch(cache, int32([[0, start, 0, 0]]), ids))
        chunks = int32([[0, 3, 0, 1], [3, end - start, start, 0]])
        saves = int32([-1] * 3 + [saved.get(at + 1, -1) for at in range(start, end)])
        rows = torch.cat([x[:3], x[start:end]])
        return operation(ops, rows, PagedBatch(cache, chunks, ids, saves)), cache

    (out, cache), (expected_out, expected) = run(len(x), saved), run(len(x), {})
    for edge, block in saved.items():
        expected[block] = run(edge, {})[1][0]
    assert torch.equal(out, expected_out)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("activation", ["silu", "gelu", "sigmoid", "tanh"])
@pytest.mark.parametrize("width", [1, 37, 9001])
def test_activate(ops, activation, width):
    torch.manual_seed(0)
    x = torch.randn(5, 2 * width) * torch.tensor([[0], [0.1], [1], [10], [1000]])
    check_rows(ops, lambda o, x: o.activate(x[:, :width], activation, 0.7), x)
    check_rows(ops, lambda o, x: o.activate(x[:, :width], activation, 1, x[:, width:].sign()), x)


@few
@given(width=st.integers(1, 70), count=st.integers(1, 4), seed=seeds)
def test_norms_and_streams(ops, width, count, seed):
    torch.manual_seed(seed)
    streams, other = torch.randn(2, 20, count * width)
    scale, plain, wide = torch.randn(1), norm_of(width), norm_of(width, count)

    def in_place(change):
        def operation(o, first, second):
            change(o, result := first.clone(), second)
            return result

        return operation

    for operation in [
        lambda o, x, _: o.normalize(x, plain),
        in_place(lambda o, x, y: o.add_normalized(x, y, wide, scale)),
        in_place(lambda o, x, y: o.add_to_streams(x, y[:, :width].contiguous(), y[:, :count])),
        lambda o, x, y: o.blend_streams(x, y, count),
        lambda o, x, y: o.match_streams(x, y, count),
    ]:
        check_rows(ops, operation, streams, other)


@few
@given(
    rows=st.integers(1, 60),
    count=st.integers(1, 20),
    width=st.integers(1, 80),
    inner=st.integers(1, 50),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    gate=st.sampled_from(["silu", "gelu"]),
    renormalize=st.booleans(),
    seed=seeds,
)
def test_experts(ops, rows, count, width, inner, dtype, gate, renormalize, seed):
    torch.manual_seed(seed)
    experts = {o: o.experts(count, width, inner, dtype, gate) for o in (ops, REFERENCE)}
    for e in range(count):
        first, second, third = torch.randn(3, inner, width) / max(width, inner) ** 0.5
        for each in experts.values():
            each.gate_up[e].load(0, first)
            each.gate_up[e].load(1, second)
            each.down[e].load(0, third.T)

    def mixture(o, x, logits):
        return experts[o](x, o.route(logits[:, 1:], seed % count + 1, renormalize))

    tied_logits = torch.randn(rows, count + 1).mul(2).round()
    check_rows(ops, mixture, torch.randn(rows, width), tied_logits)


@few
@given(
    lengths=lengths,
    channels=st.integers(1, 40) | st.just(1100),
    taps=st.integers(1, 4),
    dilation=st.integers(1, 3),
    step=steps,
    seed=seeds,
)
def test_convolve(ops, lengths, channels, taps, dilation, step, seed):
    torch.manual_seed(seed)
    layer = Convolution(3, torch.randn(taps, channels), dilation)
    check_state(
        ops,
        lambda o, x, batch: o.convolve(x[:, 1:], layer, batch),
        lambda _: [(3 + (taps - 1) * dilation * channels,)],
        [torch.randn(n, channels + 1) for n in lengths],
        step,
    )


@few
@given(
    lengths=lengths,
    key_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    key_dim=st.sampled_from([5, 16, 128]),
    value_dim=st.sampled_from([7, 32, 76]),
    activation=st.sampled_from(["silu", "sigmoid"]),
    step=steps,
    seed=seeds,
)
def test_delta_rule(ops, lengths, key_heads, group, key_dim, value_dim, activation, step, seed):
    torch.manual_seed(seed)
    heads = key_heads * group
    rates, biases = torch.randn(2, heads) * 2 - 1
    layer = DeltaLayer(5, key_heads, key_dim, rates, biases, norm_of(value_dim), activation)
    widths = [2 * key_heads * key_dim + heads * value_dim, heads * (value_dim + 2)]
    check_state(
        ops,
        lambda o, x, batch: o.delta_rule(*x.split(widths, 1), layer, batch),
        lambda o: [(5 + heads * o.matrix_floats(key_dim, value_dim),)],
        [torch.randn(n, sum(widths)) for n in lengths],
        step,
    )


@pytest.mark.parametrize("start", [1, 31, 32, 45])
def test_checkpoints_within_a_chunk(ops, start):
    torch.manual_seed(start)
    taps = Convolution(3, torch.randn(4, 1100), 2)
    rule = DeltaLayer(5, 1, 16, *torch.randn(2, 2), norm_of(76), "silu")
    check_saves(
        ops,
        lambda o, x, batch: o.convolve(x, taps, batch),
        lambda _: [(3 + 6 * 1100 + 2,)],
        torch.randn(LONGEST, 1100),
        start,
    )
    check_saves(
        ops,
        lambda o, x, batch: o.delta_rule(x[:, :184], x[:, 184:], rule, batch),
        lambda o: [(5 + 2 * o.matrix_floats(16, 76) + 2,)],
        torch.randn(LONGEST, 184 + 156),
        start,
    )


@few
@given(
    lengths=lengths,
    index_heads=st.sampled_from([1, 2, 6]),
    group=st.sampled_from([1, 3, 4]),
    budget=st.integers(1, 30),
    step=steps,
    seed=seeds,
)
def test_sparse_attention(ops, lengths, index_heads, group, budget, step, seed):
    """With few heads, many groups tie at a score of zero."""
    torch.manual_seed(seed)
    rope = rope_table(RopeParameters(), 1e4, 8, LONGEST)
    indexer = IndexerLayer(1, rope, (norm_of(12), norm_of(12)), group, budget)
    layer = AttentionLayer(0, 4, 20, rope)

    def attend(o, x, keys, kv):
        visible = o.pick_positions(x[:, 160:], indexer, keys)
        return o.attention(x[:, :160], layer, kv, visible)

    check_state(
        ops,
        attend,
        lambda o: [(2, BLOCK_TOKENS, 12), o.kv_block(1, 2, 20, torch.float32).shape],
        [torch.randn(n, 160 + 12 * (index_heads + 1)) for n in lengths],
        step,
    )


def test_the_earliest_of_equal_groups_are_picked(ops):
    rope = rope_table(RopeParameters(), 1e4, 2, 32)
    layer = IndexerLayer(0, rope, (norm_of(4), norm_of(4)), group=4, budget=2)
    batch = PagedBatch(torch.zeros(1, 1, BLOCK_TOKENS, 4), int32([[0, 18, 0, 0]]), int32([0]))
    for each in ops, REFERENCE:
        visible = each.pick_positions(torch.zeros(18, 8), layer, batch)
        assert visible[17] % 2**18 == 0b11_0000_0000_1111_1111


@few
@given(lengths=lengths, step=steps, seed=seeds)
def test_attention_that_reads_another_layers_keys_and_values(ops, lengths, step, seed):
    torch.manual_seed(seed)
    writer = AttentionLayer(1, 2, 9, None, 20, (norm_of(9), norm_of(9)), norm_of(9), scale=0.9)
    reader = replace(writer, shared=True)

    def both(o, x, kv):
        return torch.cat(
            [o.attention(x[:, :36], writer, kv), o.attention(x[:, 36:], reader, kv)], 1
        )

    sequences = [torch.randn(n, 54) for n in lengths]
    check_state(ops, both, lambda o: [o.kv_block(2, 1, 9, torch.float32).shape], sequences, step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("window", "rows"), [(1, 1), (33, 1), (33, 40), (70, 3), (70, 40)])
def test_attention_ignores_the_blocks_before_its_window(ops, dtype, window, rows):
    torch.manual_seed(0)
    layer, x = AttentionLayer(0, 4, 16, None, window), torch.randn(300, 96)
    for each in ops, REFERENCE:
        block = each.kv_block(1, 1, 16, dtype)
        cache, table = torch.zeros(11, *block.shape, dtype=block.dtype), int32(range(1, 11))
        cache[0].view(torch.uint8).fill_(255)  # NaN, in the scales of int16 too.
        each.attention(x.clone(), layer, PagedBatch(cache, int32([[0, 300, 0, 0]]), table))
        for start in range(160, 260, 16):
            freed = table.clone()
            freed[: (start + 1 - window) // BLOCK_TOKENS] = 0
            chunks, own = int32([[0, rows, start, 0]]), x[start : start + rows]
            found, expected = (
                each.attention(own.clone(), layer, PagedBatch(cache, chunks, ids))
                for ids in (freed, table)
            )
            assert torch.equal(found, expected)


def test_the_bindings_refuse_what_would_reach_outside_a_tensor(ops):
    def batch(*shape, start=0, block=0):
        return PagedBatch(torch.zeros(2, *shape), int32([[0, 2, start, 0]]), int32([block, 1]))

    def saving(*blocks):
        return replace(batch(64), saves=int32(blocks))

    x, one = torch.zeros(2, 8), torch.ones(1)
    rule = DeltaLayer(0, 1, 2, one, one, norm_of(4), "silu")
    taps = Convolution(0, torch.ones(3, 8), 2)
    indexer = IndexerLayer(0, torch.ones(40, 2), (norm_of(4), norm_of(4)), 4, 2)
    sparse = AttentionLayer(0, 1, 8, None, shared=True)
    kv = ops.kv_block(1, 1, 8, torch.float32).shape
    experts = ops.experts(3, 8, 4, torch.float32, "silu")
    for call, last_good, first_bad in [
        (lambda n: ops.convolve(x, taps, batch(n)), 32, 31),
        (lambda n: ops.convolve(x, taps, batch(32, block=n)), 1, 2),
        (lambda n: ops.convolve(x, taps, saving(-1, n)), 1, 2),
        (lambda n: ops.convolve(x, taps, saving(*[-1] * n)), 2, 1),
        (lambda n: ops.delta_rule(x, x[:, :6], rule, saving(n, 1)), -1, -2),
        (lambda n: ops.delta_rule(x, x[:, :6], rule, batch(n)), 64, 63),
        (lambda n: ops.delta_rule(x, x[:, :n], rule, batch(64)), 6, 5),
        (lambda n: ops.pick_positions(x, indexer, batch(1, 32, 4, start=n)), 38, 39),
        (lambda n: ops.attention(x, sparse, batch(*kv, start=n), int32([[1], [1]])), 30, 31),
        (lambda n: experts(x, Routes(int32([[0], [n]]), torch.ones(2, 1))), 2, 3),
        (lambda n: ops.route(x, n, True), 8, 9),
        (lambda n: ops.normalize(x, norm_of(n)), 8, 9),
        (lambda n: ops.activate(x, "silu", 1, x[:n]), 2, 1),
        (lambda n: ops.add_to_streams(x, torch.zeros(2, 4), x[:, :n]), 2, 3),
    ]:
        call(last_good)
        with pytest.raises(ValueError):
            call(first_bad)
