"""Matches a checkpoint's tensors with a model's weights, and reads them one at a time."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from hookspecs import ConfigError
from hookspecs.checkpoints import Checkpoint, QuantizedMatrix, StoredTensor
from hookspecs.models import Fused
from hookspecs.tensor_files import TensorFiles
from hookspecs.validation import suggest
from host.models.weight import FLOATS, Values, Weight, within
from host.ops.quantized import dequantize, digest

CHUNK_BYTES = 4 << 20


def spell(types: Sequence[torch.dtype | None]) -> str:
    *others, last = (str(dtype or "of an unknown type").removeprefix("torch.") for dtype in types)
    return f"{', '.join(others)} or {last}" if others else last


def check_values(name: str, weight: Weight, values: Values, error: type[Exception]) -> None:
    if weight.fixed is not None and not torch.equal(dequantize(values).cpu(), weight.fixed):
        raise error(f"the tensor {name} does not hold the values that config.json implies")


def require_present(
    weights: Mapping[str, Weight], stored: Collection[str], unread: Collection[str]
) -> set[str]:
    """Returns the names of the stored tensors that are neither for a weight nor `unread`."""
    wanted = {*weights, *(weight.fused.name for weight in weights.values() if weight.fused)}
    used = set(unread)
    for name, weight in weights.items():
        holder = weight.fused.name if weight.fused and weight.fused.name in stored else name
        if holder not in stored:
            hint = suggest(name, {*stored} - wanted - {*unread})
            raise ConfigError(f"the checkpoint lacks the tensor {name}{hint}")
        used.add(holder)
    return {*stored} - used


def no_place(key: str) -> ConfigError:
    return ConfigError(f"the checkpoint's tensor {key} has no place in this model")


class Reader:
    """Its tensors go by the names that `naming` gives them. Those it gives none are left out."""

    def __init__(self, checkpoint: Checkpoint, naming: Callable[[str], str | None]) -> None:
        self.stored: dict[str, StoredTensor] = {}
        self._checkpoint = checkpoint
        self._keys: dict[str, str] = {}
        misplaced = checkpoint.misplaced if isinstance(checkpoint, TensorFiles) else {}
        for key in sorted(key for key in misplaced if naming(key) is not None):
            raise ConfigError(f"the index puts {key} in {misplaced[key].name}, which lacks it")
        for key, stored in checkpoint.stored.items():
            if (name := naming(key)) is not None:
                if self._keys.setdefault(name, key) != key:
                    raise ConfigError(f"the checkpoint has both {self._keys[name]} and {key}")
                self.stored[name] = stored

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    @property
    def is_quantized(self) -> bool:
        return any(stored.packed_bytes for stored in self.stored.values())

    def shapes(self, without: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
        """By the names in the files."""
        return {self._keys[n]: t.shape for n, t in self.stored.items() if n not in without}

    def dtype(self, name: str, allowed: Sequence[torch.dtype] = FLOATS) -> torch.dtype:
        """A quantized matrix counts as float32."""
        stored = self._require(name)
        found = torch.float32 if stored.packed_bytes else stored.dtype
        if found is None or found not in allowed:
            key = self._keys[name]
            raise ConfigError(f"the tensor {key} is {spell([found])}, not {spell(allowed)}")
        return found

    def place(self, name: str) -> tuple[Path, str] | None:
        """The safetensors file that holds a tensor as it is, and its key there."""
        file = self.stored[name].file
        return (file, self._keys[name]) if file else None

    def stream(self, name: str) -> Iterator[Tensor]:
        """A tensor's values, a few MiB at a time. The library would read all of it for a slice."""
        path, dtype = self.stored[name].file, self.stored[name].dtype
        assert path and dtype
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            begin, end = header[self._keys[name]]["data_offsets"]
            file.seek(begin, os.SEEK_CUR)
            for at in range(begin, end, CHUNK_BYTES):
                yield torch.frombuffer(
                    bytearray(file.read(min(CHUNK_BYTES, end - at))), dtype=dtype
                )

    def differs(self, name: str, other: str) -> bool:
        """Whether it has the tensor `name`, with other values than `other`."""
        if name not in self:
            return False
        first, second = self._values(name), self._values(other)
        if isinstance(first, QuantizedMatrix) or isinstance(second, QuantizedMatrix):
            return digest(first) != digest(second)
        return not torch.equal(first, second)

    def read(
        self, weights: Mapping[str, Weight], progress: bool = False, unread: Collection[str] = ()
    ) -> Iterator[tuple[str, Values]]:
        """Each weight's whole values, once the checkpoint is known to match them.

        Beside them, it may hold only the tensors in `unread`.
        """
        left_over = require_present(weights, self.stored, unread)
        parts = {name: self.find(name, weight) for name, weight in weights.items()}
        for name in sorted(left_over):
            # Some tools write a bias of zeros for each layer that has none.
            if not name.endswith(".bias") or dequantize(self._values(name)).any():
                raise no_place(self._keys[name])

        console = Console(stderr=True)
        quiet = not (progress and console.is_terminal)
        held: dict[str, Values] = {}  # The one in hand, which may hold several weights.
        order = sorted(
            (n for n in parts if not weights[n].provided), key=lambda name: parts[name].name
        )
        for name in track(order, "Loading weights", console=console, disable=quiet):
            part, weight = parts[name], weights[name]
            if part.name not in held:
                held.clear()
                held[part.name] = self._values(part.name)
            values = within(held[part.name], part)
            check_values(self._keys[part.name], weight, values, ConfigError)
            yield name, values
            del values

    def find(self, name: str, weight: Weight) -> Fused:
        """The tensor that holds a weight, whose type and shape must be right."""
        part = Fused(name, weight.shape, ())
        if weight.fused and weight.fused.name in self:
            part = weight.fused
        self.dtype(part.name, weight.stored_types)
        if (shape := self.stored[part.name].shape) != part.shape:
            key = self._keys[part.name]
            raise ConfigError(
                f"the tensor {key} has shape {shape}, but the model's is {part.shape}"
            )
        return part

    def _require(self, name: str) -> StoredTensor:
        if name not in self:
            raise ConfigError(f"the checkpoint lacks the tensor {name}")
        return self.stored[name]

    def _values(self, name: str) -> Values:
        self._require(name)
        return self._checkpoint.read(self._keys[name])
