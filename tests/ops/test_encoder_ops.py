"""The kernels of encoders in every build, against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_check.encoders import packed
from hookspecs.ops import LayerNorm
from host.ops.reference import ReferenceOps

REFERENCE = ReferenceOps()


@pytest.mark.parametrize("width", [1, 37, 384])
def test_layer_norm(ops, width):
    torch.manual_seed(0)
    x = (
        torch.randn(40, width) * torch.logspace(-3, 3, 40)[:, None]
        + torch.logspace(-3, 3, 40)[:, None]
    )
    norm = LayerNorm(*torch.randn(2, width), 1e-7)
    whole = ops.layer_norm(x, norm)
    exact = LayerNorm(norm.weight.double(), norm.bias.double(), norm.eps)
    torch.testing.assert_close(whole, REFERENCE.layer_norm(x.double(), exact).float())
    assert torch.equal(whole, torch.cat([ops.layer_norm(row, norm) for row in x.split(1)]))


def test_gelu_erf_is_exact_to_rounding(ops):
    x = torch.cat([torch.linspace(-12, 12, 9001), torch.tensor([-1e30, 0, 1e30])])[None]
    expected = REFERENCE.activate(x.double(), "gelu_erf").float()
    torch.testing.assert_close(ops.activate(x, "gelu_erf"), expected, atol=5e-7, rtol=3e-7)


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    heads=st.integers(1, 3),
    dim=st.sampled_from([1, 12, 32, 40, 64]),
    biased=st.booleans(),
)
def test_encoder_attention(ops, lengths, heads, dim, biased):
    torch.manual_seed(0)
    qkv = (2 * torch.randn(sum(lengths), 3 * heads * dim + 3))[:, 3:]
    bias = torch.randn(heads, 2 * max(lengths) - 1) if biased else None
    whole = ops.encoder_attention(qkv, heads, packed(lengths), bias)
    expected = REFERENCE.encoder_attention(qkv, heads, packed(lengths), bias)
    torch.testing.assert_close(whole, expected, atol=5e-5, rtol=5e-5)
    alone = [ops.encoder_attention(x, heads, packed([len(x)]), bias) for x in qkv.split(lengths)]
    assert torch.equal(whole, torch.cat(alone))


@pytest.mark.parametrize(
    ("lengths", "heads", "distances"),
    [([4, 2], 2, 9), ([4], 2, 9), ([5, 0], 2, 9), ([5], 3, 9), ([5], 2, 7), ([5], 2, 10)],
)
def test_encoder_attention_refuses_what_does_not_fit(ops, lengths, heads, distances):
    qkv, bias = torch.zeros(5, 24), torch.zeros(heads, distances)
    with pytest.raises(ValueError, match="kernel arguments need"):
        ops.encoder_attention(qkv, heads, packed(lengths), bias)
