"""Poolers, which turn a prompt's hidden states into one vector. Since API 1.1."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Protocol

from hookspecs.generate import GenerateRequest

if TYPE_CHECKING:
    from torch import Tensor


class Pooler(Protocol):
    """It serves the requests whose `pooling` is its plugin's name."""

    @property
    def rows(self) -> Literal["last", "all"]:
        """Which of a prompt's rows it reads. With `all`, a request takes no prefix cache hit."""

    @property
    def max_length(self) -> int | None:
        """The default of `--max-model-len`, if that is less than the model's positions."""

    def pool(self, request: GenerateRequest, hidden: Tensor) -> Tensor:
        """A float32 vector, from one request's [rows, width] after the model's final norm.

        It runs once, on rank 0, and the result is the output's `pooled`. For the same bits on any
        number of threads, sum with `cumsum` or through the builder's `ops`. An exception fails only
        this request.
        """
