"""Mixtures of experts. No launch depends on which experts are picked, so a graph can hold them.

Each pair of a token and one of its experts is a row of both matmuls. A token's results are then
added in the order of its picks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hookspecs.ops import Gate, Gating, Routes
from host.ops.gpu import matmul, rows
from host.ops.gpu.common import INFINITY
from host.ops.gpu.linear import DeviceLinear, Policy
from host.ops.gpu.matrices import Matrices
from host.ops.interface import gate_parts

ROUTED_ROWS = 4
SCANNED_PAIRS = tl.constexpr(2048)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit(do_not_specialize=["rows"])
def route_kernel(
    ids, weights, logits, rows, stride,
    COUNT: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    x = tl.load(logits + row * stride + expert, (row < rows) & (expert < COUNT), 0)
    x = tl.where(expert < COUNT, tl.where(x > LOWEST, x, LOWEST), -INFINITY)  # Even NaN picks one.
    odds = tl.exp(x - tl.max(x, 1)[:, None])
    rank = tl.full([ROWS, COLUMNS], TOP_K, tl.int32)
    for pick in range(TOP_K):
        chosen = expert == tl.min(tl.where(x == tl.max(x, 1)[:, None], expert, COLUMNS), 1)[:, None]
        rank, x = tl.where(chosen, pick, rank), tl.where(chosen, -INFINITY, x)
    picked = rank < TOP_K
    if RENORMALIZE:
        odds = tl.where(picked, odds, 0)
    at, kept = row * TOP_K + rank, picked & (row < rows)
    tl.store(ids + at, expert, kept)
    tl.store(weights + at, odds / tl.sum(odds, 1)[:, None], kept)


@triton.jit(do_not_specialize=["count"])
def group_kernel(pairs, spans, ids, count):
    expert, experts = tl.program_id(0), tl.num_programs(0)
    begin = 0
    for first in range(0, count, SCANNED_PAIRS):
        pair = first + tl.arange(0, SCANNED_PAIRS)
        begin += tl.sum((tl.load(ids + pair, pair < count, experts) < expert).to(tl.int32), 0)
    end = begin
    for first in range(0, count, SCANNED_PAIRS):
        pair = first + tl.arange(0, SCANNED_PAIRS)
        own = (tl.load(ids + pair, pair < count, experts) == expert).to(tl.int32)
        tl.store(pairs + end + tl.cumsum(own, 0) - 1, pair, own == 1)
        end += tl.sum(own, 0)
    tl.store(spans + expert, begin)
    tl.store(spans + experts + expert, end - begin)


@triton.jit(do_not_specialize=["rows"])
def combine_kernel(
    out, results, weights, rows,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for pick in tl.static_range(TOP_K):
        pair = row * TOP_K + pick
        result = tl.load(results + pair * WIDTH + column, inside, 0).to(tl.float32)
        total += result * tl.load(weights + pair, row < rows, 0)
    tl.store(out + row * WIDTH + column, total, inside)


def route(logits: Tensor, top_k: int, renormalize: bool) -> Routes:
    tokens, count = logits.shape
    ids = torch.empty(tokens, top_k, dtype=torch.int32, device=logits.device)
    weights = torch.empty(tokens, top_k, device=logits.device)
    route_kernel[(triton.cdiv(tokens, ROUTED_ROWS),)](
        ids, weights, logits, tokens, logits.stride(0),
        COUNT=count, TOP_K=top_k, RENORMALIZE=renormalize,
        ROWS=ROUTED_ROWS, COLUMNS=triton.next_power_of_2(count),
    )  # fmt: skip
    return Routes(ids, weights)


class DeviceExperts:
    def __init__(
        self, policy: Policy, gate_up: Matrices, down: Matrices, gate: Gate | Gating
    ) -> None:
        self._gate, self._gating = gate_parts(gate)
        self.gate_up = [DeviceLinear(policy, gate_up, self._gate, e) for e in range(gate_up.count)]
        self.down = [DeviceLinear(policy, down, None, e) for e in range(down.count)]
        self._gate_up, self._down = gate_up, down

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        count, experts = routes.ids.numel(), triton.next_power_of_2(self._down.count)
        groups = matmul.Groups(routes.ids.new_empty(count), routes.ids.new_empty(2, experts))
        group_kernel[(experts,)](*groups, routes.ids.contiguous(), count, num_warps=8)

        sums = _multiply(x, self._gate_up, groups)
        if self._gating:
            inner = self._gating(sums[0].float(), routes.ids.flatten())
        else:
            inner = rows.finish(sums.new_empty(count, self._down.inputs), sums, None, self._gate)
        results = _multiply(inner, self._down, groups)
        grid, sizes = rows.tiled(out := torch.empty(x.shape, device=x.device))
        weights = routes.weights.contiguous()
        combine_kernel[grid](out, results, weights, len(x), TOP_K=weights.shape[1], **sizes)
        return out


def _multiply(x: Tensor, matrices: Matrices, groups: matmul.Groups) -> Tensor:
    shape = 1, len(groups.pairs), sum(matrices.parts)
    out = torch.empty(shape, dtype=matrices.runs[0].dtype, device=x.device)
    for start, matrix in matrices.runs.items():
        matmul.multiply(out.narrow(2, start, matrix.values.shape[1]), x, matrix, groups)
    return out
