"""Puts a tensor together from the ranks' parts, while a plugin's hook or call runs.

A plugin may ask on only some ranks, or be abandoned halfway. So the ranks first agree in the store
on what they assemble, and each call has a process group of its own.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor, distributed

from host.worker.orders import PATIENCE_SECONDS, Place

POLL_SECONDS = 0.001

Assemble = Callable[[str, Tensor], None]
"""Takes a name, and zeros with this rank's part in place. It fills in the other ranks' parts."""


class Assembly:
    def __init__(self, place: Place) -> None:
        """The ranks must pass a barrier between this and their first call."""
        self._place, self._numbers = place, count(1)
        if place.meeting:
            world: Any = distributed.group.WORLD
            self._store = distributed.PrefixStore("assembly", world.get_group_store())
            _Call(self._store, place, 0).end()

    @contextmanager
    def call(self) -> Iterator[Assemble]:
        """Every rank enters it for every call, whether that assembles anything or not."""
        if not self._place.meeting:
            yield lambda *_: None
            return
        # It stays until the next, since closing its group could cut off a slower rank.
        self._latest = call = _Call(self._store, self._place, next(self._numbers))
        yield call.assemble
        with suppress(RuntimeError):  # The link to a lost rank gives a better reason.
            call.end()


class _Call:
    def __init__(self, store: Any, place: Place, number: int) -> None:
        self._store, self._place, self._number = store, place, number
        self._tensors = 0
        self._ended = False

    def assemble(self, name: str, tensor: Tensor) -> None:
        self._require_open(name)
        self._tensors += 1
        self._post(self._tensors, name)
        for rank in range(self._place.world_size):
            while (theirs := self._posted(rank)) < (self._number, self._tensors):
                self._require_open(name)
                time.sleep(POLL_SECONDS)
            if theirs != (self._number, self._tensors, name):
                raise RuntimeError(
                    f"{name} is split across the ranks, and rank {rank} did not read it; "
                    "every rank must read the same weights, in the same order"
                )
        # Unlike a sum, this keeps every bit, and allows a part to be on several ranks.
        self._group.allreduce(tensor.view(-1).view(torch.uint8), distributed.ReduceOp.BOR).wait()

    def end(self) -> None:
        self._ended = True
        self._post(math.inf, "")

    @cached_property
    def _group(self) -> Any:
        # A client of the store serves one thread at a time, and this one may be left waiting.
        store = distributed.PrefixStore(f"call {self._number}", self._store.clone())
        timeout = timedelta(seconds=PATIENCE_SECONDS)
        return distributed.ProcessGroupGloo(
            store, self._place.rank, self._place.world_size, timeout
        )

    def _post(self, tensors: float, name: str) -> None:
        self._store.set(f"rank {self._place.rank}", f"{self._number} {tensors} {name}")

    def _posted(self, rank: int) -> tuple[int, float, str]:
        number, tensors, name = self._store.get(f"rank {rank}").decode().split(" ", 2)
        return int(number), float(tensors), name

    def _require_open(self, name: str) -> None:
        if self._ended:
            raise TimeoutError(f"the call timed out before every rank had read {name}")
