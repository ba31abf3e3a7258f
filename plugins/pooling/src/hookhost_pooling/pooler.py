"""Pools one request's rows, and runs the steps that follow."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from hookhost_pooling.encoder import layer_norm
from hookhost_pooling.modules import Mode
from hookhost_pooling.recipe import Activate, Dense, LayerNorm, Normalize, Recipe, Step
from hookhost_pooling.settings import PROMPT_TOKENS, RAW
from hookspecs import GenerateRequest
from hookspecs.models import Builder
from hookspecs.ops import Activation, Norm

Function = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Activation] = {
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "GELU": "gelu_erf",
    "SiLU": "silu",
}
LAYER_NORM_EPS, SHORTEST_VECTOR = 1e-5, 1e-12


def _total(rows: Tensor) -> Tensor:
    """Unlike `sum`, it adds in one order on any number of threads."""
    return rows.cumsum(0)[-1]


def _reduce(mode: Mode, rows: Tensor, skipped: int) -> Tensor:
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(0)
        case "mean":
            return _total(rows) / len(rows)
        case "mean_sqrt_len_tokens":
            return _total(rows) / math.sqrt(len(rows))
        case "weightedmean":
            weights = torch.arange(skipped + 1, skipped + 1 + len(rows), device=rows.device)
            return _total(rows * weights[:, None]) / weights.sum()


class RecipePooler:
    """Implements `hookspecs.Pooler`."""

    def __init__(self, recipe: Recipe, build: Builder) -> None:
        self.rows: Literal["last", "all"] = "last" if {*recipe.modes} == {"lasttoken"} else "all"
        self.max_length = recipe.max_length
        self._recipe, self._ops = recipe, build.ops
        self._steps = self._raw_steps = [self._function(step, build) for step in recipe.steps]
        if recipe.steps and isinstance(recipe.steps[-1], Normalize | Activate):
            self._raw_steps = self._steps[:-1]

    def pool(self, request: GenerateRequest, hidden: Tensor) -> Tensor:
        skipped = min(request.extensions.get(PROMPT_TOKENS, 0), len(hidden) - 1)
        x = torch.cat([_reduce(mode, hidden[skipped:], skipped) for mode in self._recipe.modes])[
            None
        ]
        for step in self._raw_steps if request.extensions.get(RAW) else self._steps:
            x = step(x)
        return x[0, : self._recipe.model.truncate_dim]

    def _function(self, step: Step, build: Builder) -> Function:
        match step:
            case Dense():
                return self._dense(step, build)
            case LayerNorm(name, width):
                norm = layer_norm(build, name, width, LAYER_NORM_EPS)
                return partial(self._ops.layer_norm, norm=norm)
            case Activate(activation):
                return partial(self._activate, activation)
            case Normalize():
                return self._normalize

    def _dense(self, step: Dense, build: Builder) -> Function:
        linear = build.linear(step.inputs, {step.name: step.outputs}, bias=step.bias, exact=True)
        carry: Function = torch.clone
        if step.residual and step.inputs != step.outputs:
            carry = build.linear(step.inputs, {step.residual: step.outputs}, exact=True)

        def dense(x: Tensor) -> Tensor:
            if x.shape[1] != step.inputs:
                raise ValueError(f"{step.name} takes {step.inputs} values, and gets {x.shape[1]}")
            out = self._activate(step.activation, linear(x))
            return out + carry(x) if step.residual else out

        return dense

    def _activate(self, name: str, x: Tensor) -> Tensor:
        if name in ACTIVATIONS:
            return self._ops.activate(x, ACTIVATIONS[name])
        return x.relu() if name == "ReLU" else x

    def _normalize(self, x: Tensor) -> Tensor:
        """An RMSNorm whose weight takes out the width."""
        width = x.shape[1]
        return self._ops.normalize(x, Norm(x.new_full((width,), width**-0.5), SHORTEST_VECTOR**2))
