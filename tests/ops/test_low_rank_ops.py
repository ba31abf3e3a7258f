"""Each row's low-rank product on every build of the kernels, and the layers that add it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_check.matmuls import factor_table
from gpu_check.quantized import random_matrix
from hookspecs.ops import Norm
from host.ops.reference import ReferenceOps

REFERENCE = ReferenceOps()
few = settings(max_examples=min(settings().max_examples, 40))
seeds = st.integers(0, 2**16)


def bits(tensor):
    return tensor.view(torch.int32).tolist()


@few
@given(
    rows=st.integers(1, 40),
    inputs=st.integers(1, 100),
    parts=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    ranks=st.lists(st.integers(1, 70), min_size=1, max_size=6),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    normed=st.booleans(),
    seed=seeds,
)
def test_a_row_gets_its_own_variants_product(ops, rows, inputs, parts, ranks, dtype, normed, seed):
    torch.manual_seed(seed)
    matrices = {}
    for rank in ranks:
        slot, part = int(torch.randint(1, 4, ())), int(torch.randint(len(parts), ()))
        a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(parts[part], rank) / rank**0.5
        matrices[slot, part] = a.to(dtype), b.to(dtype)
    table = factor_table(ops, matrices, parts)
    x, slots = torch.randn(rows, inputs), torch.randint(len(table.entries), (rows,)).int()
    norm = Norm(torch.randn(inputs), 1e-5) if normed else None

    expected = torch.zeros(rows, sum(parts))
    for (slot, part), (a, b) in matrices.items():
        product = (REFERENCE.normalize(x, norm) if norm else x) @ (b.float() @ a.float()).T
        expected.split(parts, 1)[part][slots == slot] = product[slots == slot]
    result = ops.low_rank(x, norm, table, slots)
    plain = REFERENCE.low_rank(x, norm, factor_table(REFERENCE, matrices, parts), slots)
    for found in result, plain:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    alone = [ops.low_rank(x[at : at + 1], norm, table, slots[at : at + 1]) for at in range(rows)]
    assert bits(result) == bits(torch.cat(alone))


@few
@given(
    rows=st.integers(2, 20),
    parts=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.bfloat16, torch.int8, None]),
    gate=st.sampled_from([None, "silu", "gelu"]),
    seed=seeds,
)
def test_a_layer_adds_it_before_its_gate(ops, rows, parts, dtype, gate, seed):
    torch.manual_seed(seed)
    parts = parts[:1] * 2 if gate else parts
    layer, ungated = (ops.linear(256, parts, dtype, gate=one) for one in (gate, None))
    for part, outputs in enumerate(parts):
        weight = torch.randn(outputs, 256) / 16 if dtype else random_matrix("zeros", outputs, 256)
        layer.load(part, weight)
        ungated.load(part, weight)
    x, slots = torch.randn(rows, 256), torch.arange(rows).int() % 2
    pairs = {(1, at): (torch.randn(2, 256) / 16, torch.randn(n, 2)) for at, n in enumerate(parts)}
    extra = ops.low_rank(x, None, factor_table(ops, pairs, parts), slots)

    expected = ungated(x) + extra
    if gate:
        expected = REFERENCE.activate(expected[:, : parts[0]], gate) * expected[:, parts[0] :]
    result = layer(x, None, extra)
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
    assert bits(result[::2]) == bits(layer(x)[::2])
    if not gate:
        layer.add_to(residual := torch.ones_like(result), x, extra)
        assert residual.equal(1 + result)


def test_the_binding_refuses_what_would_leave_its_tensors(ops):
    table = factor_table(ops, {(1, 0): (torch.ones(2, 8), torch.ones(4, 2))}, [4])
    x, slots = torch.ones(2, 8), torch.tensor([0, 1]).int()
    for wrong in slots + 1, slots - 1, slots[:1]:
        with pytest.raises(ValueError, match="kernel"):
            ops.low_rank(x, None, table, wrong)
    with pytest.raises(ValueError, match="stop"):
        ops.kernels.low_rank(torch.empty(2, 3), x, None, 0.0, slots, table.words, False)
    with pytest.raises(ValueError, match="extra"):
        ops.linear(8, [4, 4], torch.float32, gate="silu")(x, None, torch.ones(2, 7))
