"""Linear layers and experts against the reference, on shapes that fill no tile."""

from functools import partial

import torch

from gpu_check.compare import REFERENCE, TOLERANCE, compare, moved
from gpu_check.quantized import FORMS, random_matrix
from hookspecs.ops import Norm
from host.ops.low_rank import Factors, FactorTable
from host.ops.quantized import dequantize, take_inputs


def linear(ops, dtype, rows=(5,), width=100):
    torch.manual_seed(0)
    pairs, norm = [], Norm(torch.randn(width), 1e-6)
    for gate in "silu", "gelu", None:
        ours, true = (each.linear(width, [40, 40], dtype, gate=gate) for each in (ops, REFERENCE))
        for part in range(2):
            weight, bias = (torch.randn(40, width) * width**-0.5).to(dtype), torch.randn(40)
            for layer in ours, true:
                layer.load(part, weight)
                layer.load_bias(part, bias)
        for x in (torch.randn(count, width) for count in rows):
            pairs.append((ours(x.to(ops.device), moved(norm, ops)), true(x, norm)))
    residual, ids = torch.ones(len(x), 80, device=ops.device), torch.tensor([79, 0, 0]).int()
    ours.add_to(residual, x.to(ops.device))
    pairs += [(residual, 1 + true(x)), (ours.rows(ids.to(ops.device)), true.rows(ids))]
    return compare(pairs, dtype)


def _layers(ops, parts, gate=None):
    inputs, sizes = parts[0].shape[1], [part.shape[0] for part in parts]
    ours = ops.linear(inputs, sizes, None, gate=gate)
    true = REFERENCE.linear(inputs, sizes, torch.float32, gate=gate)
    for index, part in enumerate(parts):
        ours.load(index, part)
        true.load(index, dequantize(part))
    return ours, true


def packed(ops, forms, rows=(3,), width=256):
    """The weights are exact. Each form also has the slice that a rank would get."""
    torch.manual_seed(0)
    products, weights = [], []
    for form in forms:
        whole = random_matrix(form, 37, width)
        for matrix in whole, take_inputs(whole, slice(width - 176, width)):
            ours, true = _layers(ops, [matrix])
            ids = torch.tensor([36, 0, 5]).int()
            weights.append((ours.rows(ids.to(ops.device)), true.rows(ids)))
            for x in (torch.randn(count, matrix.shape[1]) for count in rows):
                products.append((ours(x.to(ops.device)), true(x)))
    return f"weights' {compare(weights)}, products' {compare(products, ops.dtype)}"


def mixed_parts(ops):
    """As in Q4_K_M, a layer's parts differ. The batches take each of the ways to multiply."""
    torch.manual_seed(0)
    forms = ["two levels", "two levels", "halves"]
    parts = [random_matrix(form, 20, 1024, seed) for seed, form in enumerate(forms)]
    parts.append((torch.randn(20, 1024) / 32).half())
    pairs, ids = [], torch.tensor([79, 0, 20, 40, 59]).int()
    for own, gate in (parts[1:3], "silu"), (parts, None):
        ours, true = _layers(ops, own, gate)
        for x in (torch.randn(rows, 1024) for rows in (1, 130)):
            pairs.append((ours(x.to(ops.device)), true(x)))
    return compare([*pairs, (ours.rows(ids.to(ops.device)), true.rows(ids))], ops.dtype)


def factor_table(ops, matrices, parts):
    """`matrices` are pairs of A and B, by slot and part."""
    packed = {key: Factors.of(a, b, ops.factor_panel) for key, (a, b) in matrices.items()}
    there = {key: Factors(values.to(ops.device), rank) for key, (values, rank) in packed.items()}
    return FactorTable(there, 1 + max(slot for slot, _ in matrices), parts)


def low_rank(ops, dtype, rows=(19,), width=140):
    """Three variants of a gated layer. The second leaves the first part as it is."""
    torch.manual_seed(0)
    parts, norm, pairs = [130, 130], Norm(torch.randn(width), 1e-6), []
    matrices = {
        key: ((torch.randn(r, width) * width**-0.5).to(dtype), torch.randn(130, r).to(dtype))
        for key, r in {(1, 0): 3, (1, 1): 20, (2, 1): 16, (3, 0): 1}.items()
    }
    tables = [factor_table(each, matrices, parts) for each in (ops, REFERENCE)]
    ours, true = (
        each.linear(width, parts, torch.float32, gate="silu") for each in (ops, REFERENCE)
    )
    for part in range(2):
        weight = torch.randn(130, width) * width**-0.5
        ours.load(part, weight)
        true.load(part, weight)
    for x in (torch.randn(count, width) for count in rows):
        slots = torch.arange(1, 1 + len(x)).int() % 4
        there = x.to(ops.device), moved(norm, ops)
        extra = ops.low_rank(*there, tables[0], slots.to(ops.device))
        expected = REFERENCE.low_rank(x, norm, tables[1], slots)
        assert not extra.cpu()[slots == 0].any()
        pairs += [(extra, expected), (ours(*there, extra), true(x, norm, expected))]
    return compare(pairs)


def routing(ops):
    torch.manual_seed(0)
    pairs = []
    for rows, count, top_k, renormalize in (9, 5, 5, False), (3, 130, 8, True), (1, 64, 2, False):
        logits = (2 * torch.randn(rows, count + 1)).round()  # With ties.
        ours = ops.route(logits.to(ops.device)[:, :count], top_k, renormalize)
        true = REFERENCE.route(logits[:, :count], top_k, renormalize)
        assert ours.ids.cpu().equal(true.ids)
        pairs.append((ours.weights, true.weights))
    return compare(pairs)


def experts(ops, dtype, forms=(), count=3, top_k=2, width=72, inner=40, rows=(1, 11)):
    """With `forms`, the experts take them in turn. The second expert is never picked."""
    torch.manual_seed(0)
    ours = ops.experts(count, width, inner, None if forms else dtype, "silu")
    true = REFERENCE.experts(count, width, inner, dtype, "silu")
    for e in range(count):
        for name, part, shape in [
            ("gate_up", 0, (inner, width)),
            ("gate_up", 1, (inner, width)),
            ("down", 0, (width, inner)),
        ]:
            if forms:
                weight = random_matrix(forms[e % len(forms)], *shape, seed=3 * e + part)
            else:
                weight = (torch.randn(shape) * shape[1] ** -0.5).to(dtype)
            getattr(ours, name)[e].load(part, weight)
            getattr(true, name)[e].load(part, dequantize(weight))
    pairs = []
    for x in (torch.randn(n, width) for n in rows):
        logits = torch.randn(len(x), count).index_fill(1, torch.tensor(1), -99)
        routes = REFERENCE.route(logits, top_k, True)
        there = type(routes)(*(one.to(ops.device) for one in routes))
        pairs.append((ours(x.to(ops.device), there), true(x, routes)))
    ids = torch.tensor([inner + 1, 0]).int()
    pairs.append((ours.gate_up[-1].rows(ids.to(ops.device)), true.gate_up[-1].rows(ids)))
    return compare(pairs, dtype)


BFLOAT16 = torch.bfloat16
CHECKS = {
    **{f"linear in {dtype}": partial(linear, dtype=dtype) for dtype in TOLERANCE},
    **{f"packed, {form}": partial(packed, forms=[form]) for form in FORMS},
    "packed, mixed parts": mixed_parts,
    "low rank in float16": partial(low_rank, dtype=torch.float16),
    "low rank in float32": partial(low_rank, dtype=torch.float32, rows=[2]),
    "routing": routing,
    "experts in float32": partial(experts, dtype=torch.float32),
    "experts in bfloat16": partial(experts, dtype=BFLOAT16, rows=[40]),
    "experts, packed": partial(experts, dtype=BFLOAT16, forms=["scattered"], rows=[3]),
    "experts, unlike": partial(experts, dtype=BFLOAT16, forms=["zeros", "float8"], rows=[3]),
}
LARGE = {"count": 20, "top_k": 6, "width": 1024, "inner": 384, "rows": (1, 64, 1500)}
GPU_CHECKS = {
    "linear, large": partial(linear, dtype=BFLOAT16, rows=(1, 17, 100, 700), width=4096),
    "packed, large": partial(packed, forms=["zeros", "float8"], rows=(1, 40, 300), width=4096),
    "low rank, large": partial(low_rank, dtype=torch.float16, rows=(1, 16, 700), width=4096),
    "experts, large": partial(experts, dtype=BFLOAT16, **LARGE),
    "experts, large and packed": partial(experts, dtype=BFLOAT16, forms=["zeros"], **LARGE),
}
