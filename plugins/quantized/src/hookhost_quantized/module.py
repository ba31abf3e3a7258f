"""The tensors of one quantized module, and what a format makes of them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hookhost_quantized.files import Files
from hookspecs import ConfigError
from hookspecs.checkpoints import QuantizedMatrix, StoredTensor

Shape = tuple[int, ...]
Read = Callable[[str], Tensor]
"""Gives one of a module's tensors by its suffix. Of a stack, it gives one expert's."""

STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Matrix(NamedTuple):
    """A matrix that has been checked, but not read."""

    shape: tuple[int, int]
    unpack: Callable[[Read], QuantizedMatrix]


class Format(Protocol):
    """A `quantization_config`, as a msgspec struct."""

    def prefix(self, name: str, stored: StoredTensor) -> str | None:
        """If this tensor marks a quantized module, how the names of that one's tensors begin."""

    def matrix(self, module: "Module") -> Matrix:
        """It must `require` each tensor that belongs to the matrix."""


class Part(NamedTuple):
    name: str
    expert: int | None
    rows: slice


class Module:
    """A layer, or a stack of experts. A stack's shapes are given as those of one expert."""

    def __init__(self, files: Files, prefix: str) -> None:
        self.name = prefix.removesuffix(".").removesuffix(".weight")
        self.tensors: set[str] = set()
        """Those that have been required."""
        self._files, self._prefix = files, prefix
        self._parent, _, last = self.name.rpartition(".")
        self.projections = STACKS.get(last, ()) if self._parent.endswith(".experts") else ()
        """For a stack, those that share each expert's rows."""
        self._experts: Shape = ()

    def __contains__(self, suffix: str) -> bool:
        return self._prefix + suffix in self._files.stored

    @property
    def nbytes(self) -> int:
        stored = (self._files.stored[name] for name in self.tensors)
        return sum(math.prod(one.shape) * one.dtype.itemsize for one in stored if one.dtype)

    def dtype(self, suffix: str) -> torch.dtype | None:
        return self._stored(suffix).dtype

    def require(self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: Shape) -> Shape:
        """The tensor's shape, which must be one of `shapes`. There, -1 stands for any size."""
        name, stored = self._prefix + suffix, self._stored(suffix)
        if stored.dtype not in dtypes:
            found, *wanted = (str(one).removeprefix("torch.") for one in (stored.dtype, *dtypes))
            found = found if stored.dtype else "of an unknown type"
            raise ConfigError(f"the tensor {name} is {found}, not {' or '.join(wanted)}")
        if self.projections and not self._experts:
            self._experts = stored.shape[:1]
        allowed = [self._experts + shape for shape in shapes]
        if not any(_fits(stored.shape, shape) for shape in allowed):
            implied = str(allowed[0]).replace("-1", "any")
            raise ConfigError(
                f"the tensor {name} has shape {stored.shape}, but quantization_config and the "
                f"module's other tensors imply {implied}"
            )
        self.tensors.add(name)
        return stored.shape[len(self._experts) :]

    def read(self, suffix: str, expert: int | None = None) -> Tensor:
        name = self._prefix + suffix
        return self._files.read(name) if expert is None else self._files.read_expert(name, expert)

    def parts(self, rows: int, interleaved: bool) -> list[Part]:
        """The weights that the host sees in its matrix, or in its stack of them."""
        if not self.projections:
            return [Part(f"{self.name}.weight", None, slice(0, rows))]
        count = len(self.projections)
        each, left = divmod(rows, count)
        if left:
            raise ConfigError(f"{self.name} has {rows} rows, which cannot be halved")
        shares = [
            slice(i, rows, count) if interleaved else slice(i * each, (i + 1) * each)
            for i in range(count)
        ]
        return [
            Part(f"{self._parent}.{expert}.{projection}.weight", expert, share)
            for expert in range(self._experts[0])
            for projection, share in zip(self.projections, shares, strict=True)
        ]

    def _stored(self, suffix: str) -> StoredTensor:
        if suffix not in self:
            raise ConfigError(f"the checkpoint lacks the tensor {self._prefix}{suffix}")
        return self._files.stored[self._prefix + suffix]


def before(name: str, *suffixes: str) -> str | None:
    """The name without whichever of these it ends in."""
    return next((name.removesuffix(one) for one in suffixes if name.endswith(one)), None)


def _fits(shape: Shape, pattern: Shape) -> bool:
    sizes = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(size and one in (size, -1) for size, one in sizes)
