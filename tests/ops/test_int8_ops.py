"""The int8 matmul of every build that this processor runs, against the reference in float32."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hookspecs import ConfigError
from hookspecs.ops import Norm, Routes
from host.ops.reference import ReferenceOps

REFERENCE = ReferenceOps()
GROUP = 32
seeds = st.integers(0, 2**16)


def loaded(ops, dtype, weights, biases=(), gate=None):
    layer = ops.linear(weights[0].shape[1], [len(w) for w in weights], dtype, gate=gate)
    for part, weight in enumerate(weights):
        layer.load(part, weight)
    for part, bias in enumerate(biases):
        layer.load_bias(part, bias)
    return layer


def lengths(rows):
    return rows.double().norm(dim=1).float()


@given(
    rows=st.integers(1, 60) | st.just(200),
    inputs=st.integers(1, 100) | st.sampled_from([256, 545, 1500]),
    parts=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    bias=st.booleans(),
    normed=st.booleans(),
    seed=seeds,
)
def test_linear(ops, rows, inputs, parts, bias, normed, seed):
    torch.manual_seed(seed)
    weights = [torch.randn(outputs, inputs) for outputs in parts]
    biases = [torch.randn(outputs) for outputs in parts if bias]
    ours = loaded(ops, torch.int8, weights, biases)
    theirs = loaded(REFERENCE, torch.float32, weights, biases)
    x, weight = torch.randn(rows, inputs) ** 3, torch.cat(weights)
    norm = Norm(torch.randn(inputs), 1e-5) if normed else None

    result = ours(x, norm)
    scale = lengths(REFERENCE.normalize(x, norm) if norm else x)[:, None] * lengths(weight)
    # Rounding errors are 1% of each product, and cancel as the root of their number.
    assert (
        (result - theirs(x, norm)).abs() <= 0.1 * scale / max(inputs, GROUP) ** 0.5 + 1e-6
    ).all()
    assert torch.equal(result, torch.cat([ours(part, norm) for part in x.split(seed % 7 + 1)]))

    residual = torch.randn(rows, sum(parts))
    expected = residual + ours(x)
    ours.add_to(residual, x)
    assert torch.equal(residual, expected)
    ids = torch.randint(sum(parts), [rows], dtype=torch.int32)
    assert (lengths(ours.rows(ids) - weight[ids]) <= 0.012 * lengths(weight[ids])).all()


def test_the_error_is_about_a_hundredth_of_the_result(ops):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 512), torch.randn(50, 512)
    x[:, 7] *= 100
    expected = x @ weight.T
    assert (loaded(ops, torch.int8, [weight])(x) - expected).norm() < 0.01 * expected.norm()


@given(kept=st.integers(1, GROUP), level=st.booleans(), seed=seeds)
def test_no_sum_overflows_where_inputs_line_up_with_weights(ops, kept, level, seed):
    """The kernels see a group through a Hadamard transform, so these are shaped behind one."""
    torch.manual_seed(seed)
    hadamard = torch.ones(1, 1)
    while len(hadamard) < GROUP:
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    seen = torch.randn(24, GROUP)
    seen = seen.sign() if level else seen
    seen[:12, kept:] = 0
    seen[12:, (torch.arange(GROUP) % 4 >= 2) | (torch.arange(GROUP) >= 2 * kept)] = 0
    rows = torch.cat([seen, -seen, seen.abs()]) @ hadamard
    error = loaded(ops, torch.int8, [rows])(rows) - rows @ rows.T
    assert (error.abs() <= 0.03 * lengths(rows)[:, None] * lengths(rows)).all()


def test_rows_of_any_size_keep_their_precision_and_a_nan_stays_in_its_row(ops):
    torch.manual_seed(0)
    weight, x = torch.randn(40, 96), torch.randn(24, 96) * 10 ** torch.arange(-9.0, 15)[:, None]
    layer = loaded(ops, torch.int8, [weight])
    result, expected = layer(x), x @ weight.T
    assert (lengths(result - expected) < 0.02 * lengths(expected)).all()
    x[0], x[1, 50] = 0, torch.nan
    changed = layer(x)
    assert not changed[0].any() and changed[1].isnan().all()
    assert torch.equal(changed[2:], result[2:])


@given(
    rows=st.integers(1, 30),
    width=st.integers(1, 100),
    inner=st.integers(1, 70),
    gate=st.sampled_from(["silu", "gelu"]),
    seed=seeds,
)
def test_gates_and_experts_are_made_of_the_same_products(ops, rows, width, inner, gate, seed):
    torch.manual_seed(seed)
    experts, x, results = (
        ops.experts(3, width, inner, torch.int8, gate),
        torch.randn(rows, width),
        [],
    )
    for gate_up, down in zip(experts.gate_up, experts.down, strict=True):
        weights = [torch.randn(inner, width) for _ in range(2)]
        for part, weight in enumerate(weights):
            gate_up.load(part, weight)
        down.load(0, torch.randn(width, inner))
        first, second = loaded(ops, torch.int8, weights)(x).chunk(2, dim=1)
        torch.testing.assert_close(
            gate_up(x), REFERENCE.activate(first, gate, times=second), atol=1e-4, rtol=1e-4
        )
        results.append(down(gate_up(x)))
    ids = torch.randint(3, [rows, 1], dtype=torch.int32)
    expected = torch.stack(results)[ids[:, 0], torch.arange(rows)]
    assert torch.equal(experts(x, Routes(ids, torch.ones(rows, 1))), expected)


def test_a_matrix_that_does_not_fit_is_refused(ops):
    with pytest.raises(ValueError):
        ops.linear(32, [16], torch.int8)(torch.zeros(2, 33))
    with pytest.raises(ConfigError, match="input width"):
        ops.linear(2**17 + 1, [16], torch.int8)
