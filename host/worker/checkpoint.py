"""Reads safetensors files, one tensor at a time."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hookspecs import ConfigError
from hookspecs.model_files import weight_files
from hookspecs.models import Fused
from hookspecs.validation import suggest
from host.models.weight import FLOATS, Stored, Weight

CHUNK_BYTES = 4 << 20
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
}


def spell(types: Sequence[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in types)
    return f"{', '.join(others)} or {last}" if others else last


def check_values(name: str, weight: Weight, values: Tensor, error: type[Exception]) -> None:
    if weight.fixed is not None and not torch.equal(values.cpu(), weight.fixed):
        raise error(f"the tensor {name} does not hold the values that config.json implies")


class Checkpoint:
    """Its tensors go by the names that `naming` gives them. Those it gives none are left out."""

    def __init__(self, folder: Path, naming: Callable[[str], str | None]) -> None:
        self.stored: dict[str, Stored] = {}
        self._files: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}
        self._keys: dict[str, str] = {}
        for path, listed in weight_files(folder).items():
            try:
                # Mapped pages would count as a second copy of the weights.
                file = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"cannot read {path}: {error}") from None
            held = set(file.keys())
            if absent := [key for key in (listed or held) - held if naming(key) is not None]:
                raise ConfigError(f"the index puts {min(absent)} in {path.name}, which lacks it")
            for key in sorted(held & (listed or held)):
                if (name := naming(key)) is None:
                    continue
                if self._keys.setdefault(name, key) != key:
                    raise ConfigError(f"the checkpoint has both {self._keys[name]} and {key}")
                if name in self._paths:
                    files = f"{self._paths[name].name} and {path.name}"
                    raise ConfigError(f"{files} both hold {key}, and no index says which to use")
                self._files[name], self._paths[name] = file, path
                view = file.get_slice(key)
                self.stored[name] = Stored(tuple(view.get_shape()), DTYPES.get(view.get_dtype()))

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def shapes(self, without: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
        """By the names in the files."""
        return {self._keys[n]: t.shape for n, t in self.stored.items() if n not in without}

    def dtype(self, name: str, allowed: Sequence[torch.dtype] = FLOATS) -> torch.dtype:
        found = self._slice(name).get_dtype()
        if DTYPES.get(found) not in allowed:
            raise ConfigError(f"the tensor {self._keys[name]} is {found}, not {spell(allowed)}")
        return DTYPES[found]

    def place(self, name: str) -> tuple[Path, str]:
        """A tensor's file, and its key there."""
        return self._paths[name], self._keys[name]

    def stream(self, name: str) -> Iterator[Tensor]:
        """A tensor's values, a few MiB at a time. The library would read all of it for a slice."""
        path, key = self.place(name)
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            begin, end = header[key]["data_offsets"]
            file.seek(begin, os.SEEK_CUR)
            for at in range(begin, end, CHUNK_BYTES):
                data = bytearray(file.read(min(CHUNK_BYTES, end - at)))
                yield torch.frombuffer(data, dtype=DTYPES[header[key]["dtype"]])

    def differs(self, name: str, other: str) -> bool:
        """Whether it has the tensor `name`, with other values than `other`."""
        return name in self and not torch.equal(self._tensor(name), self._tensor(other))

    def read(
        self, weights: Mapping[str, Weight], progress: bool = False, unread: Collection[str] = ()
    ) -> Iterator[tuple[str, Tensor]]:
        """This rank's slice of each weight, once the checkpoint is known to match them.

        Beside them, it may hold only the tensors in `unread`.
        """
        wanted = {*weights, *(weight.fused.name for weight in weights.values() if weight.fused)}
        for name, weight in weights.items():
            if name not in self and not (weight.fused and weight.fused.name in self):
                hint = suggest(name, self.stored.keys() - wanted - set(unread))
                raise ConfigError(f"the checkpoint lacks the tensor {name}{hint}")
        parts = {name: self.find(name, weight) for name, weight in weights.items()}
        if extra := self.stored.keys() - {part.name for part in parts.values()} - set(unread):
            key = self._keys[min(extra)]
            raise ConfigError(f"the checkpoint's tensor {key} has no place in this model")

        console = Console(stderr=True)
        quiet = not (progress and console.is_terminal)
        fused: dict[str, Tensor] = {}  # The one in hand: reading a slice can read all of it.
        order = sorted(
            (n for n in parts if not weights[n].provided), key=lambda name: parts[name].name
        )
        for name in track(order, "Loading weights", console=console, disable=quiet):
            part, weight = parts[name], weights[name]
            if part.name not in fused:
                fused = {part.name: self._tensor(part.name)} if part.at else {}
            own = fused[part.name][part.at][weight.own] if fused else self._tensor(name, weight.own)
            check_values(self._keys[part.name], weight, own, ConfigError)
            yield name, own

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

    def _slice(self, name: str) -> Any:
        if name not in self:
            raise ConfigError(f"the checkpoint lacks the tensor {name}")
        return self._files[name].get_slice(self._keys[name])

    def _tensor(self, name: str, own: tuple[slice, ...] = ()) -> Tensor:
        view = self._slice(name)
        try:
            tensor: Tensor = view[own] if own else self._files[name].get_tensor(self._keys[name])
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"cannot read the tensor {self._keys[name]}: {error}") from None
        return tensor
