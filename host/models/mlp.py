"""The feed-forward half of a layer: one gated MLP, or a mixture of them."""

from dataclasses import dataclass

from torch import Tensor

from hookspecs.models import FeedForward
from hookspecs.ops import Experts, Linear, Norm, Ops


@dataclass
class Mlp:
    gate_up: Linear
    down: Linear

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self.down(self.gate_up(x, norm))

    def add_to(self, hidden: Tensor, norm: Norm) -> None:
        self.down.add_to(hidden, self.gate_up(hidden, norm))


@dataclass
class Mixture:
    """Routed experts, and perhaps a shared one, whose gate is the router's last output."""

    ops: Ops
    router: Linear
    experts: Experts
    shared: FeedForward | None
    count: int
    top_k: int
    renormalize: bool

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        x = self.ops.normalize(x, norm) if norm else x
        logits = self.router(x)
        if self.shared:
            logits, shared_gate = logits.split_with_sizes((self.count, 1), 1)
        out = self.experts(x, self.ops.route(logits, self.top_k, self.renormalize))
        if self.shared:
            out += self.shared(x).mul_(self.ops.activate(shared_gate, "sigmoid"))
        return out

    def add_to(self, hidden: Tensor, norm: Norm) -> None:
        hidden += self(hidden, norm)
