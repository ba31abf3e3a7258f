"""A model's variants, each of which adds low-rank products to some of its linear layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from torch import Tensor

from hookspecs.ops import Norm
from host.ops.interface import HostOps, LoadableLinear
from host.ops.low_rank import Factors, FactorTable


class Variant(NamedTuple):
    digest: bytes
    """Of its whole matrices, so it is the same on any number of ranks."""
    factors: Mapping["VariedLinear", Mapping[int, Factors]]
    """By layer and part."""


class Variants:
    """Names lead to digests. A variant that has lost its name stays until it is dropped."""

    def __init__(self, ops: HostOps) -> None:
        self.ops = ops
        self.names: dict[str, bytes] = {}
        self.slots: dict[bytes | None, int] = {None: 0}
        self.on_change: Callable[[], object] = lambda: None
        self.rows: dict[int, Tensor] = {}
        """Each row's slot, by the number of rows. It is empty unless some row has a variant."""
        self.unfit: dict[bytes | None, str] = {}
        """For those that cannot run: the layer whose rows were not the batch's tokens."""
        self._held: dict[bytes, Variant] = {}

    def name(self, name: str, variant: Variant | None) -> None:
        if variant is None:
            self.names.pop(name, None)
            return
        self.names[name] = variant.digest
        if variant.digest not in self._held:
            taken = set(self.slots.values())
            self.slots[variant.digest] = next(slot for slot in count() if slot not in taken)
            self._held[variant.digest] = variant
            self._update(variant)

    def drop(self, digest: bytes) -> None:
        del self.slots[digest]
        self.unfit.pop(digest, None)
        self._update(self._held.pop(digest))

    @contextmanager
    def selecting(self, slots: Iterable[Tensor]) -> Iterator[None]:
        """Within it, a layer takes each row's slot from the tensor that is as long as its input."""
        self.rows = {one.shape[0]: one for one in slots}
        try:
            yield
        finally:
            self.rows = {}

    def give_up(self, layer: "VariedLinear") -> None:
        self.unfit |= {key: layer.name for key, one in self._held.items() if layer in one.factors}

    def _update(self, changed: Variant) -> None:
        """A table has every slot, so a new one changes the layers of the other variants too."""
        self.on_change()
        slots = max(self.slots.values()) + 1
        for layer in {layer for one in (changed, *self._held.values()) for layer in one.factors}:
            factors = {
                (self.slots[digest], part): pair
                for digest, one in self._held.items()
                for part, pair in one.factors.get(layer, {}).items()
            }
            layer.table = FactorTable(factors, slots, layer.parts) if factors else None


class VariedLinear:
    """Implements `Linear`, and adds the products of each row's variant before the layer's gate."""

    def __init__(
        self, name: str, own: LoadableLinear, parts: Sequence[int], variants: Variants
    ) -> None:
        self.name, self.parts = name, parts
        self.table: FactorTable | None = None
        self._own, self._variants = own, variants

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self._own(x, norm, self._extra(x, norm, self.table) if self.table else None)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self._own.add_to(residual, x, self._extra(x, None, self.table) if self.table else None)

    def rows(self, ids: Tensor) -> Tensor:
        return self._own.rows(ids)

    def _extra(self, x: Tensor, norm: Norm | None, table: FactorTable) -> Tensor | None:
        variants = self._variants
        if (slots := variants.rows.get(x.shape[0])) is not None:
            return variants.ops.low_rank(x, norm, table, slots)
        if variants.rows:
            variants.give_up(self)
        return None


class Site(NamedTuple):
    """A part of a layer, and which of a matrix's outputs and inputs this rank has in it."""

    layer: VariedLinear
    part: int
    outputs: slice | Tensor = slice(None)
    inputs: slice = slice(None)


class Sites(NamedTuple):
    """Where a checkpoint's matrix is multiplied."""

    shape: tuple[int, ...]
    """Outputs and inputs, whichever way it is stored."""
    each: Sequence[Site]
