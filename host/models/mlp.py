"""The feed-forward half of a layer: one gated MLP, or a mixture of them."""

from functools import partial
from typing import Protocol

from torch import Tensor

from host.models.model import Builder, Part, Weight
from host.ops.interface import Experts, Gate, Norm


class FeedForward(Protocol):
    def add_to(self, hidden: Tensor, norm: Norm) -> None:
        """Add its result for the normalised rows to them."""


class Mlp:
    def __init__(
        self,
        build: Builder,
        name: str,
        width: int,
        inner: int,
        gate: Gate = "silu",
        bias: bool = False,
    ) -> None:
        parts = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = build.linear(width, parts, bias=bias, gate=gate, split="outputs")
        self.down = build.linear(inner, {f"{name}.down_proj": width}, bias=bias, split="inputs")

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self.down(self.gate_up(x, norm))

    def add_to(self, hidden: Tensor, norm: Norm) -> None:
        self.down.add_to(hidden, self.gate_up(hidden, norm))


def build_experts(
    build: Builder, name: str, count: int, width: int, inner: int, gate: Gate = "silu"
) -> Experts:
    """Each rank has a share of every expert, and so gives a partial sum."""
    experts = build.ops.experts(count, width, inner // build.ranks.size, build.matrix_dtype, gate)
    rows = (build.ranks.share(inner),) if build.ranks.size > 1 else ()
    columns = (slice(None), *rows) if rows else ()
    gate_up = partial(Part, f"{name}.gate_up_proj", (count, 2 * inner, width))
    down = partial(Part, f"{name}.down_proj", (count, width, inner))
    place = partial(Weight, quantized=build.quantized)
    for e in range(count):
        for part, which in enumerate(["gate", "up"]):
            load = partial(experts.gate_up[e].load, part)
            fused = gate_up((e, slice(part * inner, (part + 1) * inner)))
            weight = place((inner, width), build.dtype, load, rows, fused)
            build.weights[f"{name}.{e}.{which}_proj.weight"] = weight
        load = partial(experts.down[e].load, 0)
        weight = place((width, inner), build.dtype, load, columns, down((e,)))
        build.weights[f"{name}.{e}.down_proj.weight"] = weight
    return experts


class Mixture:
    """Routed experts, and with `shared_inner` a gated one that every token goes through."""

    def __init__(
        self,
        build: Builder,
        name: str,
        width: int,
        inner: int,
        count: int,
        top_k: int,
        renormalize: bool,
        shared_inner: int = 0,
    ) -> None:
        self.ops, self.ranks = build.ops, build.ranks
        self.count, self.top_k, self.renormalize = count, top_k, renormalize
        self.experts = build_experts(build, f"{name}.experts", count, width, inner)
        gates = {f"{name}.gate": count}
        self.shared = None
        if shared_inner:
            self.shared = Mlp(build, f"{name}.shared_expert", width, shared_inner)
            gates[f"{name}.shared_expert_gate"] = 1
        self.gates = build.linear(width, gates, exact=True)

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.gates(x)
        if self.shared:
            logits, shared_gate = logits.split_with_sizes((self.count, 1), 1)
        out = self.ranks.sum(self.experts(x, self.ops.route(logits, self.top_k, self.renormalize)))
        if self.shared:
            out += self.shared(x).mul_(self.ops.activate(shared_gate, "sigmoid"))
        return out

    def add_to(self, hidden: Tensor, norm: Norm) -> None:
        hidden += self(self.ops.normalize(hidden, norm))
