"""AMX and i8mm give the bits that the vector kernels give. The emulators' checks have both."""

import pytest
import torch

from gpu_check.quantized import FORMS, random_matrix
from host.ops import native

OUTPUTS = 40
ROUNDED = {"int8": torch.int8, "int16": torch.int16}


@pytest.fixture(scope="module")
def ops():
    best = native.NativeOps(native.best_variant(plain=False), threads=2)
    if not best.kernels.use_matrix_unit(True):
        pytest.skip("this processor has no matrix unit")
    return best


def assert_same_bits(ops, layer, x):
    assert ops.kernels.use_matrix_unit(False) is None
    expected = layer(x)
    ops.kernels.use_matrix_unit(True)
    assert expected.any() and layer(x).view(torch.int32).equal(expected.view(torch.int32))


@pytest.mark.parametrize("form", [*FORMS, *ROUNDED])
@pytest.mark.parametrize(("rows", "inputs"), [(16, 1024), (19, 768), (145, 256)])
def test_a_matmul_has_the_same_bits_without_the_unit(ops, form, rows, inputs):
    torch.manual_seed(rows)
    layer = ops.linear(inputs, [OUTPUTS], ROUNDED.get(form))
    weight = random_matrix(form, OUTPUTS, inputs) if form in FORMS else torch.randn(OUTPUTS, inputs)
    layer.load(0, weight)
    layer.load_bias(0, torch.randn(OUTPUTS))
    assert_same_bits(ops, layer, torch.randn(rows, inputs) ** 3)


@pytest.mark.parametrize("form", ROUNDED)
@pytest.mark.parametrize("inputs", [1, 64, 100, 576])
def test_so_have_the_largest_sums_at_any_width(ops, form, inputs):
    torch.manual_seed(inputs)
    weight = torch.randn(OUTPUTS, inputs).sign()
    layer = ops.linear(inputs, [OUTPUTS], ROUNDED[form])
    layer.load(0, weight)
    assert_same_bits(ops, layer, torch.cat([weight[:9], -weight[:9]]))


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_log_names_the_unit_unless_it_is_turned_off(ops, setting, monkeypatch, caplog):
    monkeypatch.setenv("HOOKHOST_MATRIX_UNIT", setting)
    with caplog.at_level("INFO", native.__name__):
        native.NativeOps(native.best_variant(plain=False), threads=2)
    assert ("Integer matmuls use" in caplog.text) == (setting == "1")
