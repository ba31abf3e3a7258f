"""The live model's weights: what they hold, and how they are replaced."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from hookspecs import ConfigError, RequestError
from host.models.model import Weight
from host.validation import suggest
from host.worker.checkpoint import DERIVED, DTYPES, Checkpoint

applied: ContextVar[list["Update"]] = ContextVar("applied")
"""Collects the updates that the current hook or call wants loaded."""


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Weights:
    """Implements `hookspecs.Model`. `twins` are further names for weights that are tied."""

    def __init__(self, places: Mapping[str, Weight], twins: Mapping[str, str]) -> None:
        self.places = places
        self.twins = twins
        self.digests: dict[str, bytes] = {}
        self.weight_shapes = {name: place.shape for name, place in places.items()}

    def load(self, slices: Iterable[tuple[str, Tensor]]) -> None:
        for name, own in slices:
            own = own.to(self.places[name].dtype).contiguous()
            self.places[name].load(own)
            self.digests[name] = xxhash.xxh3_128_digest(_bytes(own))

    def digest(self, *, split: bool = True) -> str:
        """Of this rank's values; without `split`, only of those that every rank holds."""
        names = [name for name, place in self.places.items() if split or not place.own]
        return xxhash.xxh3_128_hexdigest(b"".join(self.digests[name] for name in names))

    def new_update(self) -> "Update":
        return Update(self)

    def load_weights(
        self, weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
    ) -> set[str]:
        update, names = Update(self), set()
        for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
            update.add(name, tensor)
            names.add(name)
        update.apply()
        return names


class Staged(NamedTuple):
    offset: int
    shape: torch.Size
    digest: bytes


class Update:
    """Implements `hookspecs.WeightUpdate`."""

    def __init__(self, weights: Weights) -> None:
        self.staged: dict[str, Staged] = {}
        self._weights = weights
        self._twin_digests: dict[str, bytes] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (It lives as long as this object.)
        weakref.finalize(self, self._file.close)

    def check(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        if name.endswith(DERIVED):
            return
        places = self._weights.places
        if not (place := places.get(self._weights.twins.get(name, name))):
            raise RequestError(f"the model has no weight {name!r}{suggest(name, places)}")
        if tuple(shape) != place.shape:
            raise RequestError(f"{name} has shape {tuple(shape)}, but the model's is {place.shape}")
        if dtype not in DTYPES.values():
            raise RequestError(f"{name} is {dtype}; weights must be float32, float16 or bfloat16")

    def add(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise RequestError(f"{name} is a {type(tensor).__name__}, not a tensor")
        self.check(name, tensor.shape, tensor.dtype)
        if not name.endswith(DERIVED):
            self._stage(name, tensor.detach()[self._place(name).own])

    def add_folder(self, folder: Path) -> None:
        try:
            checkpoint = Checkpoint(folder)
            twins = {name: self._place(name) for name in self._weights.twins if name in checkpoint}
            for name, own in checkpoint.read({**self._weights.places, **twins}):
                self._stage(name, own)
        except ConfigError as error:
            raise RequestError(str(error)) from None

    def apply(self) -> None:
        for twin, digest in self._twin_digests.items():
            name = self._weights.twins[twin]
            staged = self.staged.get(name)
            if digest != (staged.digest if staged else self._weights.digests[name]):
                raise RequestError(f"{twin} differs from {name}, but this model ties them")
        if (updates := applied.get(None)) is None:
            raise RuntimeError("weights can be loaded only on the thread of a hook or a call")
        updates.append(self)

    def read(self) -> Iterator[tuple[str, Tensor]]:
        for name, staged in self.staged.items():
            own = torch.empty(staged.shape, dtype=self._place(name).dtype)
            self._file.seek(staged.offset)
            self._file.readinto(_bytes(own))
            yield name, own

    def _place(self, name: str) -> Weight:
        return self._weights.places[self._weights.twins.get(name, name)]

    def _stage(self, name: str, own: Tensor) -> None:
        own = own.to("cpu", self._place(name).dtype).contiguous()
        digest = xxhash.xxh3_128_digest(_bytes(own))
        if name in self._weights.twins:
            self._twin_digests[name] = digest
            return
        offset = self._file.seek(0, 2)
        self._file.write(_bytes(own))
        self._file.flush()  # A full disk must show now, while nothing has changed.
        self.staged[name] = Staged(offset, own.shape, digest)
