"""Every build of the kernels that this processor runs, against the reference."""

import math
import sys
from collections import Counter
from copy import copy
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hookspecs import ConfigError
from hookspecs.models import RopeParameters
from hookspecs.ops import BLOCK_TOKENS, AttentionLayer, Norm, PagedBatch
from host.models.rope import rope_table
from host.ops import select_ops
from host.ops.interface import Sampling
from host.ops.reference import ReferenceOps

REFERENCE = ReferenceOps()
seeds = st.integers(0, 2**16)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


@given(
    rows=st.integers(1, 120),
    inputs=st.integers(1, 100) | st.just(1500),
    parts=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    gate=st.sampled_from([None, "silu", "gelu"]),
    bias=st.booleans(),
    normed=st.booleans(),
    seed=seeds,
)
def test_linear(ops, rows, inputs, parts, dtype, gate, bias, normed, seed):
    torch.manual_seed(seed)
    parts = parts[:1] * 2 if gate else parts
    ours, theirs = (each.linear(inputs, parts, dtype, gate=gate) for each in (ops, REFERENCE))
    for part, outputs in enumerate(parts):
        weight, offsets = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
        for layer in ours, theirs:
            layer.load(part, weight)
            if bias:
                layer.load_bias(part, offsets)
    x = torch.randn(rows, inputs)
    norm = Norm(torch.randn(inputs), 1e-5) if normed else None

    result = ours(x, norm)
    torch.testing.assert_close(result, theirs(x, norm), atol=1e-4, rtol=1e-4)
    assert torch.equal(result, torch.cat([ours(part, norm) for part in x.split(seed % 7 + 1)]))
    if not gate:
        residual = torch.randn(rows, sum(parts))
        expected = residual + ours(x)
        ours.add_to(residual, x)
        assert torch.equal(residual, expected)
        ids = torch.randint(sum(parts), [rows], dtype=torch.int32)
        assert torch.equal(ours.rows(ids), theirs.rows(ids))


def attend(ops, layer, kv_heads, dtype, sequences, step):
    """Feed all sequences `step` tokens at a time, through shuffled blocks that hold stale data."""
    counts = [math.ceil(len(qkv) / BLOCK_TOKENS) for qkv in sequences]
    block = ops.kv_block(2, kv_heads, layer.head_dim, dtype)
    cache = (torch.randn(sum(counts), *block.shape) * 1e4).to(
        block.dtype
    )  # As scales, some are NaN.
    block_ids = torch.randperm(sum(counts), dtype=torch.int32)
    outputs = [[] for _ in sequences]
    for start in range(0, max(map(len, sequences)), step):
        pieces = {i: q[start : start + step] for i, q in enumerate(sequences) if len(q) > start}
        chunks, row = [], 0
        for index, piece in pieces.items():
            chunks.append([row, len(piece), start, sum(counts[:index])])
            row += len(piece)
        batch = PagedBatch(cache, int32(chunks), block_ids)
        out = ops.attention(torch.cat(list(pieces.values())), layer, batch)
        for index, piece in zip(pieces, out.split([chunk[1] for chunk in chunks]), strict=True):
            outputs[index].append(piece)
    return torch.cat([piece for output in outputs for piece in output])


@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=3),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7]),
    head_dim=st.sampled_from([2, 8, 24, 64, 80, 100]),
    window=st.none() | st.integers(1, 200),
    normed=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    step=st.integers(1, 70),
    seed=seeds,
)
def test_attention(ops, lengths, kv_heads, group, head_dim, window, normed, dtype, step, seed):
    torch.manual_seed(seed)
    rope = rope_table(RopeParameters(), 10_000.0, head_dim, 300)
    norms = tuple(Norm(torch.randn(head_dim), 1e-5) for _ in "qk") if normed else None
    layer = AttentionLayer(1, kv_heads * group, head_dim, rope, window, norms)
    sequences = [torch.randn(n, (group + 2) * kv_heads * head_dim) for n in lengths]

    whole = attend(ops, layer, kv_heads, dtype, sequences, 300)
    expected = attend(REFERENCE, layer, kv_heads, dtype, sequences, 300)
    tolerance = 2e-5 if dtype == torch.float32 else 1e-3
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)
    assert torch.equal(whole, attend(ops, layer, kv_heads, dtype, sequences, step))


@given(
    lengths=st.lists(st.integers(1, 200), min_size=1, max_size=2),
    group=st.sampled_from([1, 3]),
    head_dim=st.sampled_from([2, 9, 24, 64, 80]),
    window=st.none() | st.integers(1, 200),
    step=st.integers(1, 70),
    seed=seeds,
)
def test_attention_in_int8(ops, lengths, group, head_dim, window, step, seed):
    torch.manual_seed(seed)
    (narrow := copy(ops)).int8_kv = True
    layer = AttentionLayer(1, 2 * group, head_dim, None, window)
    sequences = [torch.randn(n, (group + 2) * 2 * head_dim) for n in lengths]
    whole = attend(narrow, layer, 2, torch.float16, sequences, 300)
    expected = attend(REFERENCE, layer, 2, torch.float32, sequences, 300)
    assert 0 < (whole - expected).norm() < 0.015 * expected.norm()
    assert torch.equal(whole, attend(narrow, layer, 2, torch.float16, sequences, step))


@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=2),
    group=st.sampled_from([1, 3, 7]),
    head_dim=st.sampled_from([2, 24, 64, 100]),
    window=st.none() | st.integers(1, 200),
    narrow=st.booleans(),
    step=st.integers(1, 70),
    seed=seeds,
)
def test_attention_in_int16(ops, lengths, group, head_dim, window, narrow, step, seed):
    torch.manual_seed(seed)
    (floats := copy(ops)).int8_kv = narrow
    (fast := copy(floats)).int16_attention = True
    layer = AttentionLayer(1, 2 * group, head_dim, None, window)
    sequences = [torch.randn(n, (group + 2) * 2 * head_dim) for n in lengths]
    whole, expected = (attend(o, layer, 2, torch.float16, sequences, 300) for o in (fast, floats))
    assert (whole - expected).norm() < 0.002 * expected.norm()
    assert torch.equal(whole, attend(fast, layer, 2, torch.float16, sequences, step))


@pytest.mark.parametrize("head_dim", [64, 512])
def test_no_sum_of_int16_attention_overflows_where_all_elements_are_alike(ops, head_dim):
    (fast := copy(ops)).int16_attention = True
    layer, qkv = AttentionLayer(0, 1, head_dim, None), torch.ones(140, 3 * head_dim)
    qkv[::2, head_dim:] = -1  # These score lowest, unless a sum wraps round.
    found = attend(fast, layer, 1, torch.float16, [qkv], 140)[1:]
    assert 0 < (found - 1).abs().max() < 0.002


def test_int8_keys_survive_a_huge_element_that_they_all_share(ops):
    torch.manual_seed(0)
    (narrow := copy(ops)).int8_kv = True
    layer, qkv = AttentionLayer(0, 1, 128, None), torch.randn(100, 3 * 128)
    qkv[:, 128 + 5] = 100  # Rounded as they stand, the others would have three or four levels.
    found = attend(narrow, layer, 1, torch.float16, [qkv], 100)
    expected = attend(REFERENCE, layer, 1, torch.float32, [qkv], 100)
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("heads", [1, 3])
def test_attention_that_sees_ahead_and_rotates_by_row(ops, heads):
    torch.manual_seed(0)
    runs, rope = [1, 1, 150, 1, 7, 70, 1], rope_table(RopeParameters(), 1e4, 16, 231)
    ahead = int32([left for run in runs for left in reversed(range(run))])
    qkv, rope = torch.randn(231, (heads + 2) * 16), rope[torch.randperm(231)]

    def run(ops, *ends):
        block, outputs = ops.kv_block(1, 1, 16, torch.float32), []
        cache = torch.full((8, *block.shape), 1e4)
        for start, end in pairwise([0, *ends]):
            layer = AttentionLayer(0, heads, 16, rope[start:end], 100, rope_by_row=True)
            chunks, blocks = int32([[0, end - start, start, 0]]), int32(range(8))
            batch = PagedBatch(cache, chunks, blocks, ahead=ahead[start:end])
            outputs.append(ops.attention(qkv[start:end].clone(), layer, batch))
        return torch.cat(outputs)

    torch.testing.assert_close(run(ops, 231), run(REFERENCE, 231), atol=2e-5, rtol=0)
    assert torch.equal(run(ops, 231), run(ops, 1, 152, 160, 231))


def test_the_16_bit_cache_keeps_15_bits_of_a_vector_of_any_size(ops):
    torch.manual_seed(0)
    values = torch.randn(64, 512) * 10 ** torch.linspace(-5, 30, 64)[:, None]
    values[0] = 0
    layer = AttentionLayer(0, 1, 512, rope_table(RopeParameters(), 1e4, 512, 64), window=1)
    qkv = torch.cat([torch.zeros(64, 1024), values], dim=1)
    errors = attend(ops, layer, 1, torch.bfloat16, [qkv], 64) - values
    assert (errors.abs() <= values.abs().amax(1, keepdim=True) * 1.02 * 2**-16).all()


@given(vocab=st.integers(1, 3000), spread=st.floats(0.1, 50), seed=seeds)
def test_log_softmax(ops, vocab, spread, seed):
    torch.manual_seed(seed)
    logits = torch.randn(3, vocab) * spread
    torch.testing.assert_close(ops.log_softmax(logits), REFERENCE.log_softmax(logits))


@given(
    vocab=st.integers(1, 3000) | st.just(20_000),
    temperature=st.sampled_from([0, 0.01, 0.7, 1, 100]),
    min_p=st.sampled_from([0, 0.05, 1]),
    top_k=st.sampled_from([-1, 0, 1, 5, 100, 5000]),
    top_p=st.sampled_from([0, 0.3, 0.9, 1]),
    ties=st.booleans(),
    seed=seeds,
)
def test_sampling_picks_what_the_reference_does(
    ops, vocab, temperature, min_p, top_k, top_p, ties, seed
):
    torch.manual_seed(seed)
    logits = torch.randn(4, vocab) * 3
    logits = logits.round() if ties else logits
    logits[:, 1::7] = -torch.inf
    settings = [Sampling(temperature, min_p, top_k, top_p, float(u)) for u in torch.rand(4)]
    assert torch.equal(ops.sample(logits, settings), REFERENCE.sample(logits, settings))


@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p", "shares"),
    [
        (1, 0, 0, 1, [10, 40, 20, 30]),
        (0.5, 0, 0, 1, [1, 16, 4, 9]),
        (1, 0.6, 0, 1, [0, 4, 0, 3]),
        (1, 0, 3, 1, [0, 4, 2, 3]),
        (1, 0, 0, 0.71, [0, 4, 2, 3]),
        (1, 0, 3, 0.75, [0, 4, 0, 3]),
    ],
)
def test_even_draws_give_the_filtered_distribution(ops, temperature, min_p, top_k, top_p, shares):
    draws = 6300
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().repeat(draws, 1)
    settings = [Sampling(temperature, min_p, top_k, top_p, (i + 0.5) / draws) for i in range(draws)]
    counts = Counter(ops.sample(logits, settings).tolist())
    assert [counts[token] for token in range(4)] == [s * draws // sum(shares) for s in shares]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_still_give_a_token_of_the_vocabulary(ops, value, temperature):
    for each in ops, REFERENCE:
        [token] = each.sample(torch.full((1, 300), value), [Sampling(temperature, 0, 5, 0.5, 0.9)])
        assert 0 <= token < 300


def test_the_binding_refuses_what_would_reach_outside_a_tensor(ops):
    linear = ops.linear(8, [16], torch.float32)
    for x in torch.zeros(2, 9), torch.zeros(8, 2).T, torch.zeros(2, 8).double(), torch.zeros(8):
        with pytest.raises(ValueError):
            linear(x)
    for ids in [-1], [64]:
        with pytest.raises(ValueError):
            linear.rows(int32(ids))

    layer = AttentionLayer(0, 1, 16, rope_table(RopeParameters(), 1e4, 16, 40))
    cache = torch.zeros(2, *ops.kv_block(1, 1, 16, torch.float32).shape)
    ops.attention(
        torch.zeros(2, 48), layer, PagedBatch(cache, int32([[0, 2, 38, 0]]), int32([0, 1]))
    )
    for chunk, blocks in [
        ([0, 2, 39, 0], [0, 1]),
        ([0, 2, 38, 1], [0, 1]),
        ([0, 2, 38, 0], [0, 2]),
        ([0, 3, 0, 0], [0]),
        ([1, 2, 0, 0], [0]),
    ]:
        with pytest.raises(ValueError):
            ops.attention(
                torch.zeros(2, 48), layer, PagedBatch(cache, int32([chunk]), int32(blocks))
            )


def test_without_the_extension_the_reference_serves_with_a_warning(monkeypatch, caplog):

    monkeypatch.setitem(sys.modules, "host.ops._portable", None)
    assert select_ops("auto", 2).name == "reference"
    assert "native kernels are missing" in caplog.text
    with pytest.raises(ConfigError, match="--ops native"):
        select_ops("native", 2)
