"""The operations in plain torch: what the kernels are tested against, and the slow back end.

torch's sums depend on the shape of the batch, so results here can differ in their last bits.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hookspecs.ops import (
    BLOCK_TOKENS,
    Activation,
    AttentionLayer,
    Block,
    Convolution,
    DeltaLayer,
    Gate,
    Gating,
    IndexerLayer,
    LayerNorm,
    Norm,
    PagedBatch,
    Routes,
)
from host.ops.interface import HostOps, LoadableExperts, LoadableLinear, Sampling, gate_parts
from host.ops.low_rank import FactorTable

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu_erf": functional.gelu,
}
BITS = torch.arange(BLOCK_TOKENS)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    weight = norm.weight.view(norm.streams, -1)
    parts = x.unflatten(-1, (-1, *weight.shape))
    return (functional.rms_norm(parts, weight.shape[1:], eps=norm.eps) * weight).flatten(-3)


def _rotate(heads: Tensor, rope: Tensor | None, positions: Tensor) -> Tensor:
    if rope is None:
        return heads
    cos, sin = rope[positions, None].chunk(2, dim=-1)
    first, second, rest = heads.tensor_split([rope.shape[1] // 2, rope.shape[1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _paged(batch: PagedBatch) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each chunk's rows and positions, and the block and offset of all of its positions so far."""
    for first_row, rows, start, first_block in batch.chunks.tolist():
        positions = torch.arange(start + rows, device=batch.cache.device)
        blocks = batch.block_ids[first_block + positions // BLOCK_TOKENS]
        own = slice(first_row, first_row + rows)
        yield own, positions[start:], blocks, positions % BLOCK_TOKENS


def _recurrent(batch: PagedBatch, offset: int, *shape: int) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows, and a layer's part of its block."""
    for first_row, rows, start, first_block in batch.chunks.tolist():
        block = batch.cache[int(batch.block_ids[first_block])]
        state = block[offset : offset + torch.Size(shape).numel()].view(shape)
        yield slice(first_row, first_row + rows), state if start else state.zero_()


def _saved(batch: PagedBatch, rows: slice, offset: int, *shape: int) -> dict[int, Tensor]:
    """By row: a layer's part of the block that gets the state after that row."""
    blocks = [] if batch.saves is None else batch.saves[rows].tolist()
    parts = batch.cache[:, offset : offset + torch.Size(shape).numel()]
    return {row: parts[id].view(shape) for row, id in enumerate(blocks, rows.start) if id >= 0}


def _pick(logits: Tensor, how: Sampling) -> int:
    if how.temperature == 0 or not logits.max().isfinite():
        return int(logits.argmax())
    weights = ((logits - logits.max()) / how.temperature).double().exp()
    weights[weights < how.min_p] = 0
    if 0 < how.top_k < len(logits):
        weights[logits < logits.topk(how.top_k).values[-1]] = 0
    if how.top_p < 1:
        order = logits.argsort(descending=True)
        mass = weights[order].cumsum(0)
        weights[logits < logits[order[torch.searchsorted(mass, how.top_p * mass[-1])]]] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, how.draw * mass[-1], right=True))


class ReferenceLinear:
    """Holds weights as float32, in which torch multiplies fastest, after rounding to `dtype`."""

    calls = 0

    def __init__(
        self, inputs: int, parts: Sequence[int], dtype: torch.dtype, gate: Gate | None
    ) -> None:
        self._weight = torch.empty(sum(parts), inputs)
        self._bias = torch.zeros(sum(parts))
        self._parts = list(parts)
        self._dtype = dtype
        self._gate = gate

    def load(self, part: int, weight: Tensor) -> None:
        self._weight.split(self._parts)[part].copy_(weight.to(self._dtype))

    def load_bias(self, part: int, bias: Tensor) -> None:
        self.bias(part).copy_(bias)

    def bias(self, part: int) -> Tensor:
        return self._bias.split_with_sizes(self._parts)[part]

    def __call__(self, x: Tensor, norm: Norm | None = None, extra: Tensor | None = None) -> Tensor:
        ReferenceLinear.calls += 1
        out = functional.linear(_normalize(x, norm) if norm else x, self._weight, self._bias)
        if extra is not None:
            out += extra
        if self._gate:
            gate, up = out.chunk(2, dim=-1)
            return ACTIVATIONS[self._gate](gate) * up
        return out

    def add_to(self, residual: Tensor, x: Tensor, extra: Tensor | None = None) -> None:
        residual += self(x, None, extra)

    def rows(self, ids: Tensor) -> Tensor:
        return self._weight[ids]


class ReferenceExperts:
    def __init__(
        self,
        gate_up: Sequence[LoadableLinear],
        down: Sequence[LoadableLinear],
        gating: Gating | None,
    ) -> None:
        self.gate_up, self.down, self._gating = gate_up, down, gating

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        out = torch.zeros_like(x)
        for expert in routes.ids.unique().tolist():
            rows, choices = torch.where(routes.ids == expert)
            inner = self.gate_up[expert](x[rows])
            if self._gating:
                inner = self._gating(inner, routes.ids[rows, choices])
            result = self.down[expert](inner)
            out.index_add_(0, rows, result * routes.weights[rows, choices, None])
        return out


class ReferenceOps(HostOps):
    name = "reference"

    def linear(
        self, inputs: int, parts: Sequence[int], dtype: torch.dtype, *, gate: Gate | None = None
    ) -> LoadableLinear:
        return ReferenceLinear(inputs, parts, dtype, gate)

    def experts(
        self, count: int, width: int, inner: int, dtype: torch.dtype, gate: Gate | Gating
    ) -> LoadableExperts:
        fused, gating = gate_parts(gate)
        return ReferenceExperts(
            [self.linear(width, [inner] * 2, dtype, gate=fused) for _ in range(count)],
            [self.linear(inner, [width], dtype) for _ in range(count)],
            gating,
        )

    def low_rank(self, x: Tensor, norm: Norm | None, table: FactorTable, slots: Tensor) -> Tensor:
        x, out = _normalize(x, norm) if norm else x, x.new_zeros(len(x), sum(table.parts))
        for (slot, part), (values, rank) in table.factors.items():
            if (rows := slots == slot).any():
                a, b, _ = values.float().split([rank * x.shape[1], table.parts[part] * rank, 1])
                product = x[rows] @ a.view(rank, -1).T @ b.view(-1, rank).T
                out[rows, slice(*table.columns[part])] = product
        return out

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        if renormalize:
            return Routes(ids.int(), logits.gather(1, ids).softmax(1))
        return Routes(ids.int(), logits.softmax(1).gather(1, ids))

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return _normalize(x, norm)

    def add_normalized(
        self, residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None = None
    ) -> None:
        residual += _normalize(x, norm)
        residual *= 1 if scale is None else scale

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, norm.eps)

    def activate(
        self, x: Tensor, activation: Activation, scale: float = 1, times: Tensor | None = None
    ) -> Tensor:
        out = ACTIVATIONS[activation](x * scale)
        return out if times is None else out * times

    def kv_block(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Block:
        block = Block((layers, BLOCK_TOKENS, 2 * kv_heads, head_dim), torch.float32)
        return block.in_rows(layers * BLOCK_TOKENS * 2)

    def attention(
        self, qkv: Tensor, layer: AttentionLayer, batch: PagedBatch, visible: Tensor | None = None
    ) -> Tensor:
        cache = batch.cache[:, layer.index]
        outputs = []
        for rows, positions, blocks, offsets in _paged(batch):
            q, kv = qkv[rows].unflatten(1, (-1, layer.head_dim)).tensor_split([layer.heads], dim=1)
            q = _normalize(q, layer.qk_norms[0]) if layer.qk_norms else q
            entries = positions - positions[0] + rows.start if layer.rope_by_row else positions
            q = _rotate(q, layer.rope, entries)
            if not layer.shared:
                k, v = kv.chunk(2, dim=1)
                k = _normalize(k, layer.qk_norms[1]) if layer.qk_norms else k
                v = _normalize(v, layer.v_norm) if layer.v_norm else v
                k = _rotate(k, layer.rope, entries)
                cache[blocks[positions], offsets[positions]] = torch.cat([k, v], dim=1)
            # A mask would not hide a NaN in a block that has left the window.
            window = layer.window or len(blocks)
            context = torch.arange(max(len(blocks) - len(q) + 1 - window, 0), len(blocks))
            keys, values = cache[blocks[context], offsets[context]].transpose(0, 1).chunk(2)

            distance = positions[:, None] - context
            ahead = 0 if batch.ahead is None else batch.ahead[rows, None]
            seen = (distance >= -ahead) & (distance < window)
            if visible is not None:
                seen &= (visible[rows, :, None] >> BITS & 1).flatten(1)[:, context].bool()
            if layer.sinks is not None:  # A key and a value of zeros, whose mask is its score.
                keys, values = (functional.pad(one, (0, 0, 0, 1)) for one in (keys, values))
                sinks = layer.sinks[:, None, None].expand(-1, len(q), 1)
                seen = torch.cat([seen.float().log().expand(layer.heads, -1, -1), sinks], dim=2)
            mixed = functional.scaled_dot_product_attention(
                q.transpose(0, 1), keys, values, seen, scale=layer.scale, enable_gqa=True
            )
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PagedBatch, bias: Tensor | None = None
    ) -> Tensor:
        outputs = []
        for own in qkv.split(batch.chunks[:, 1].tolist()):
            q, k, v = own.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
            at = torch.arange(len(own), device=qkv.device)
            added = None if bias is None else bias[:, bias.shape[1] // 2 + at - at[:, None]]
            mixed = functional.scaled_dot_product_attention(q, k, v, added)
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def pick_positions(self, qk: Tensor, layer: IndexerLayer, batch: PagedBatch) -> Tensor:
        cache, group = batch.cache[:, layer.index], layer.group
        longest = int((batch.chunks[:, 1] + batch.chunks[:, 2]).max())
        count = partial(torch.arange, device=self.device)
        groups = count(longest + -longest % BLOCK_TOKENS) // group
        picks = []
        for rows, positions, blocks, offsets in _paged(batch):
            heads = qk[rows].unflatten(1, (-1, cache.shape[2]))
            cache[blocks[positions], offsets[positions]] = heads[:, -1]
            starts = count(len(blocks) // group) * group
            members = starts[:, None] + count(group)
            means = cache[blocks[members], offsets[members]].mean(1, keepdim=True)
            keys = _rotate(_normalize(means, layer.qk_norms[1]), layer.rope, starts)[:, 0]
            q = _rotate(_normalize(heads[:, :-1], layer.qk_norms[0]), layer.rope, positions)

            complete = (positions[:, None] + 1) // group
            scores = (
                torch.matmul(q, keys.T).relu().sum(1).masked_fill(starts >= complete * group, -1)
            )
            best = scores.argsort(dim=1, descending=True, stable=True)[:, : layer.budget]
            picked = q.new_zeros(len(q), (len(groups) - 1) // group + 1, dtype=torch.bool)
            picks.append(picked.scatter(1, best, True)[:, groups] | (groups >= complete))
        words: Tensor = torch.cat(picks).unflatten(1, (-1, BLOCK_TOKENS)) << count(BLOCK_TOKENS)
        return words.sum(2).int()

    def convolve(self, x: Tensor, layer: Convolution, batch: PagedBatch) -> Tensor:
        taps, channels = layer.weight.shape
        length, outputs = (taps - 1) * layer.dilation, []
        for rows, tail in _recurrent(batch, layer.offset, length, channels):
            inputs = torch.cat([tail, x[rows]])
            tail.copy_(inputs[len(inputs) - length :])
            for row, saved in _saved(batch, rows, layer.offset, length, channels).items():
                saved.copy_(inputs[row + 1 - rows.start :][:length])
            windows = inputs.unfold(0, length + 1, 1)[..., :: layer.dilation]
            outputs.append((windows * layer.weight.T).sum(2))
        return functional.silu(torch.cat(outputs)) if layer.silu else torch.cat(outputs)

    def matrix_floats(self, key_dim: int, value_dim: int) -> int:
        return key_dim * value_dim

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, layer: DeltaLayer, batch: PagedBatch
    ) -> Tensor:
        heads, value_dim = len(layer.log_rate), len(layer.norm.weight)
        qk, v = qkv.tensor_split([2 * layer.key_heads * layer.key_dim], dim=1)
        qk, v = qk.unflatten(1, (-1, 1, layer.key_dim)), v.unflatten(1, (heads, 1, value_dim))
        qk = qk / (qk.square().sum(3, keepdim=True) + 1e-6).sqrt()
        q, k = qk.repeat_interleave(heads // layer.key_heads, dim=1).chunk(2, dim=1)
        opening, strength, step = gates.split([heads * value_dim, heads, heads], dim=1)
        decay = (-layer.log_rate.exp() * functional.softplus(step + layer.step_bias)).exp()

        out = v.new_empty(v.shape)
        for rows, matrices in _recurrent(batch, layer.offset, heads, layer.key_dim, value_dim):
            saved = _saved(batch, rows, layer.offset, *matrices.shape)
            for t in range(rows.start, rows.stop):
                matrices *= decay[t, :, None, None]
                change = (v[t] - k[t] @ matrices) * strength[t, :, None, None].sigmoid()
                matrices += k[t].mT @ change
                out[t] = q[t] @ matrices
                if t in saved:
                    saved[t].copy_(matrices)
        out = _normalize(out.flatten(1) * layer.key_dim**-0.5, layer.norm)
        return self.activate(opening, layer.activation, times=out)

    def blend_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        return (streams * gates.sigmoid()).view(len(streams), count, -1).mean(1)

    def add_to_streams(self, streams: Tensor, update: Tensor, gates: Tensor) -> None:
        weights = 2 * (gates / gates.shape[1]).sigmoid()
        streams += (weights[:, :, None] * update[:, None]).flatten(1)

    def match_streams(self, streams: Tensor, keys: Tensor, count: int) -> Tensor:
        products = (streams * keys).unflatten(1, (count, -1))
        match = products.sum(2) / products.shape[2] ** 0.5
        return torch.sigmoid(match.abs().clamp(min=1e-6).sqrt() * match.sign())

    def progress(self) -> int:
        return ReferenceLinear.calls

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=-1)

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        tokens = [_pick(row, how) for row, how in zip(logits, settings, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)
