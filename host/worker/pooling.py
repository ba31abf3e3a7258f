"""Plugins' poolers. The engine gives one to each request that names it, and the runner feeds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from hookspecs import GenerateRequest, Pooler
from host.worker.logits import failing_request

if TYPE_CHECKING:
    from torch import Tensor


class BoundPooler(NamedTuple):
    """A plugin's pooler, with what it needs of the model."""

    pooler: Pooler
    every_row: bool
    final_hidden: Callable[[Tensor], Tensor]
    whole: bool
    """Whether a prompt must be computed in one pass, as an encoder's must."""


@dataclass
class Pooling:
    """One request's. It keeps the rows of earlier chunks, if its pooler reads them."""

    request: GenerateRequest
    bound: BoundPooler
    _earlier: Tensor | None = field(default=None, init=False)

    def read(self, hidden: Tensor, start: int, end: int) -> Tensor | None:
        """Take a chunk's rows. After the prompt's last, it gives the vector or a `RequestError`."""
        length, bound = len(self.request.prompt_token_ids), self.bound
        if not bound.every_row:
            return self._pool(bound.final_hidden(hidden[-1:])) if end == length else None
        rows = bound.final_hidden(hidden)
        if len(rows) < length:
            if self._earlier is None:
                self._earlier = rows.new_empty(length, rows.shape[1])
            self._earlier[start:end] = rows
            if end < length:
                return None
            rows, self._earlier = self._earlier, None
        return self._pool(rows)

    def _pool(self, rows: Tensor) -> Tensor:
        with failing_request(self.request.pooling or "", "its pooler"):
            vector = self.bound.pooler.pool(self.request, rows)
            if vector.ndim != 1 or vector.dtype != rows.dtype or vector.device != rows.device:
                raise TypeError("pool must return a float32 vector, on the device of its input")
            return vector
