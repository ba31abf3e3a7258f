"""Runs experts on the C kernels in two steps, with a family's own gate between them."""

from collections.abc import Sequence
from functools import reduce
from types import ModuleType

import torch
from torch import Tensor

from hookspecs.ops import Gating, Routes


def run_with_gating(
    kernels: ModuleType,
    x: Tensor,
    routes: Routes,
    gate_up: Sequence[object],
    down: object,
    inner: int,
    gating: Gating,
) -> Tensor:
    """The matrices are as the kernels take them. `gate_up` is one stack of them, or two."""
    ids = routes.ids.view(-1)
    outputs, results = torch.empty(len(ids), 2 * inner), torch.empty(len(ids), x.shape[1])
    for matrices, columns in zip(gate_up, outputs.chunk(len(gate_up), 1), strict=True):
        kernels.multiply_routed(columns, x, routes.ids, matrices)
    kernels.multiply_routed(results, gating(outputs, ids), ids[:, None], down)
    choices = results.mul_(routes.weights.view(-1, 1)).unflatten(0, (len(x), -1)).unbind(1)
    total: Tensor = reduce(torch.add, choices)
    return total.contiguous()
