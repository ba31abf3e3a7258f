"""The native kernels on matrices that stay as their checkpoints have quantized them."""

from dataclasses import replace

import pytest
import torch

from gpu_check.quantized import FORMS, random_matrix
from hookspecs.ops import Norm, Routes
from host.ops import native
from host.ops.quantized import require_sound, take_inputs
from host.ops.reference import ReferenceExperts, ReferenceOps

ROWS, WIDTH = 70, 768


@pytest.fixture(scope="module", params=native.variants())
def ops(request):
    return native.NativeOps(request.param, 2)


def layer_of(ops, *parts, gate=None):
    dtype = None if ops.quantizes else torch.float32
    layer = ops.linear(parts[0].shape[1], [one.shape[0] for one in parts], dtype, gate=gate)
    for index, part in enumerate(parts):
        plain = ops.quantizes or isinstance(part, torch.Tensor)
        layer.load(index, part if plain else part.dequantize())
    return layer


def whole_inputs(rows, width):
    """Rounding to int8 changes none of them, in whichever groups."""
    generator = torch.Generator().manual_seed(rows)
    return torch.randint(-1, 2, (rows, width), generator=generator) * 127 / 64


def assert_near(got, expected, share):
    assert (got - expected).norm() <= share * expected.norm()


@pytest.mark.parametrize("form", FORMS)
def test_the_weights_keep_their_exact_values(ops, form):
    require_sound(matrix := random_matrix(form, ROWS, WIDTH))
    layer, weights = layer_of(ops, matrix), matrix.dequantize()
    assert layer.rows(torch.arange(ROWS, dtype=torch.int32)).equal(weights)
    for rows in 1, 7:
        x = whole_inputs(rows, WIDTH)
        assert_near(layer(x), (x.double() @ weights.double().T).float(), 1e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_codes_and_inputs_overflow_no_sum(ops, form, sign):
    matrix = random_matrix(form, ROWS, WIDTH)
    highest = 448 if matrix.codes.is_floating_point() else 2**matrix.bits - 1
    matrix = replace(matrix, codes=torch.full((ROWS, WIDTH), highest).to(matrix.codes.dtype))
    for rows in 1, 2:
        x = torch.full((rows, WIDTH), float(sign))
        assert_near(layer_of(ops, matrix)(x), x @ matrix.dequantize().T, 1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_a_row_has_the_same_bits_in_any_batch(ops, form):
    matrix, x = random_matrix(form, ROWS, WIDTH), torch.randn(300, WIDTH)
    layer = layer_of(ops, matrix)
    whole = layer(x)
    assert_near(whole, x @ matrix.dequantize().T, 0.01)
    for rows in *range(1, 9), 133:
        assert layer(x[5 : 5 + rows]).equal(whole[5 : 5 + rows])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inputs", [slice(0, 384), slice(384, 768), slice(100, 117), slice(5, 700)])
def test_a_rank_s_share_of_the_inputs_is_cut_without_rounding(ops, form, inputs):
    matrix = random_matrix(form, ROWS, WIDTH)
    require_sound(share := take_inputs(matrix, inputs))
    weights = matrix.dequantize()[:, inputs]
    assert share.dequantize().equal(weights)
    x = whole_inputs(3, weights.shape[1])
    assert_near(layer_of(ops, share)(x), x @ weights.T, 1e-5)


@pytest.mark.parametrize("gate", [None, "silu", "gelu"])
def test_the_parts_of_a_layer_may_differ_in_form(ops, gate):
    parts = [random_matrix(form, ROWS, WIDTH) for form in ("two levels", "halves")]
    parts += [] if gate else [torch.randn(3, WIDTH) / 30]
    ours, theirs = (layer_of(one, *parts, gate=gate) for one in (ops, ReferenceOps()))
    for index, part in enumerate(parts):
        ours.load_bias(index, bias := torch.randn(part.shape[0]))
        theirs.load_bias(index, bias)
    x, norm = torch.randn(9, WIDTH), Norm(torch.rand(WIDTH), 1e-6)
    assert_near(ours(x, norm), theirs(x, norm), 0.02)
    if not gate:
        ours.add_to(residual := torch.ones(9, 2 * ROWS + 3), x)
        assert residual.equal(1 + ours(x))


@pytest.mark.parametrize("form", ["two levels", "float8", "scattered"])
def test_experts_match_and_have_the_same_bits_in_any_batch(ops, form):
    count, width, inner = 4, 256, 512
    ours = ops.experts(count, width, inner, None, "silu")
    theirs = ReferenceOps().experts(count, width, inner, torch.float32, "silu")
    for e in range(count):
        places = (
            ("gate_up", 0, inner, width),
            ("gate_up", 1, inner, width),
            ("down", 0, width, inner),
        )
        for name, part, *shape in places:
            matrix = random_matrix(form, *shape, seed=2 * e + part)
            getattr(ours, name)[e].load(part, matrix)
            getattr(theirs, name)[e].load(part, matrix.dequantize())
    x, routes = torch.randn(20, width), ops.route(torch.randn(20, count), 3, True)
    assert_near(whole := ours(x, routes), theirs(x, routes), 0.03)
    assert ours(x[:1], Routes(*(one[:1] for one in routes))).equal(whole[:1])


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.int8])
def test_experts_with_a_gating_equal_their_layers_one_by_one(ops, dtype):
    def gating(outputs, experts):
        gate, up = outputs.chunk(2, 1)
        return gate.clamp(max=0.5) * (up + experts[:, None])

    count, width, inner = 5, 64, 96
    ours = ops.experts(count, width, inner, dtype, gating)
    for e in range(count):
        layers = [(ours.gate_up[e], part, inner, width) for part in range(2)]
        for layer, part, *shape in [*layers, (ours.down[e], 0, width, inner)]:
            matrix = random_matrix("table", *shape, seed=2 * e + part)
            layer.load(part, matrix.dequantize() if dtype else matrix)
    x, routes = torch.randn(40, width), ops.route(torch.randn(40, count), 3, True)
    one_by_one = ReferenceExperts(ours.gate_up, ours.down, gating)
    assert_near(whole := ours(x, routes), one_by_one(x, routes), 1e-6)
    assert ours(x[:1], Routes(*(one[:1] for one in routes))).equal(whole[:1])


@pytest.mark.parametrize("form", ["one zero", "float8"])
def test_a_nan_or_a_row_of_zeros_stays_in_its_row(ops, form):
    x = torch.zeros(3, WIDTH)
    x[1, 40] = torch.nan
    out = layer_of(ops, random_matrix(form, ROWS, WIDTH))(x)
    assert out[1].isnan().all() and not out[::2].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 3}, "codes must be below"),
        ({"block_size": 64}, "scales must have shape"),
        ({"table": [0] * 16}, "a table has"),
        ({"columns": torch.zeros(WIDTH, dtype=torch.int32)}, "each input once"),
    ],
)
def test_a_matrix_that_is_not_sound_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        require_sound(replace(random_matrix("one zero", ROWS, WIDTH), **changes))
