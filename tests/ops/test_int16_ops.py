"""The int16 matmul of every build that this processor runs, against the reference in float32."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from hookspecs.ops import Norm
from host.ops.reference import ReferenceOps

REFERENCE = ReferenceOps()
RUN = 256
seeds = st.integers(0, 2**16)


def loaded(ops, dtype, weights, gate=None, biased=False):
    layer = ops.linear(weights[0].shape[1], [len(w) for w in weights], dtype, gate=gate)
    for part, weight in enumerate(weights):
        layer.load(part, weight)
        if biased:
            layer.load_bias(part, weight[:, 0].contiguous())
    return layer


@given(
    rows=st.integers(1, 60) | st.just(200),
    inputs=st.integers(1, 100) | st.sampled_from([RUN - 1, RUN, RUN + 1, 1500]),
    parts=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    gate=st.sampled_from([None, None, "silu"]),
    biased=st.booleans(),
    normed=st.booleans(),
    seed=seeds,
)
def test_linear(ops, rows, inputs, parts, gate, biased, normed, seed):
    torch.manual_seed(seed)
    weights = [torch.randn(n, inputs) / inputs**0.5 for n in (parts[:1] * 2 if gate else parts)]
    ours = loaded(ops, torch.int16, weights, gate, biased)
    theirs = loaded(REFERENCE, torch.float32, weights, gate, biased)
    x, norm = torch.randn(rows, inputs), Norm(torch.randn(inputs), 1e-5) if normed else None

    result = ours(x, norm)
    torch.testing.assert_close(result, theirs(x, norm), atol=4e-3 if gate else 1e-3, rtol=1e-3)
    assert torch.equal(result, torch.cat([ours(part, norm) for part in x.split(seed % 7 + 1)]))
    if not gate:
        ids = torch.randint(sum(parts), [rows], dtype=torch.int32)
        torch.testing.assert_close(ours.rows(ids), theirs.rows(ids), atol=1e-4, rtol=0)


def test_it_errs_less_than_bfloat16_inputs_even_beside_an_outlier(ops):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 512).bfloat16().float(), torch.randn(50, 512)
    x[:, 7] *= 1000
    expected = x @ weight.T
    error = (loaded(ops, torch.int16, [weight])(x) - expected).norm()
    assert error < 0.2 * (x.bfloat16().float() @ weight.T - expected).norm()


@given(kept=st.integers(1, RUN), level=st.booleans(), size=st.integers(-9, 9), seed=seeds)
def test_no_sum_overflows_where_inputs_line_up_with_weights(ops, kept, level, size, seed):
    torch.manual_seed(seed)
    row = torch.zeros(1, RUN)
    row[0, :kept] = (torch.randn(kept).sign() if level else torch.randn(kept)) * 10.0**size
    found = loaded(ops, torch.int16, [torch.cat([row, -row])])(row)
    torch.testing.assert_close(
        found[0], row.square().sum() * torch.tensor([1, -1]), rtol=1e-3, atol=0
    )


@given(places=st.lists(st.integers(0, 7), min_size=1, max_size=2), seed=seeds)
def test_no_sum_overflows_where_a_large_input_lies_beside_a_large_weight(ops, places, seed):
    torch.manual_seed(seed)
    weight = torch.cat([torch.eye(8), -torch.eye(8)])
    x = torch.zeros(1, 8)
    x[0, places] = torch.randn(len(places)).sign()
    torch.testing.assert_close(loaded(ops, torch.int16, [weight])(x), x @ weight.T)


def test_zeros_stay_zeros_and_a_nan_spoils_only_its_row(ops):
    x = torch.zeros(3, 300)
    x[1, 299] = torch.nan
    found = loaded(ops, torch.int16, [torch.randn(5, 300)])(x)
    assert found[1].isnan().all() and not found[::2].any()
