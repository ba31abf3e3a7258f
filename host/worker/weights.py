"""The live model's weights: what they hold, and how they are replaced."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from threading import Thread, current_thread
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from hookspecs import ConfigError, RequestError
from hookspecs.models import Fused
from hookspecs.tensor_files import TensorFiles
from hookspecs.validation import suggest
from host.models.variants import Variant, Variants
from host.models.weight import Values, Weight, select, within
from host.ops.memory import ALIGNMENT
from host.ops.quantized import bytes_of, dequantize, digest
from host.worker.assembly import Assemble
from host.worker.checkpoint import Reader, check_values, spell
from host.worker.parameters import read_parameter
from host.worker.variants import stage_variant


class Digests(NamedTuple):
    own: bytes
    """Of this rank's slice of a weight."""
    whole: bytes


class Weights:
    """Implements `hookspecs.Model`. `twins` are further names for weights that are tied.

    `naming` gives the name in `places` of a checkpoint's tensor, and `weight_shapes` lists those
    that the model was loaded from. If they are `compared` with another server's, digests also
    cover what this rank does not hold. They always cover the builder's `choices`.
    `embedding` names the token table, which no variant changes even where the head is its twin.
    `tower` names a media encoder's weights, which variants pass over.
    """

    def __init__(
        self,
        places: Mapping[str, Weight],
        twins: Mapping[str, str],
        naming: Callable[[str], str | None],
        weight_shapes: Mapping[str, tuple[int, ...]],
        compared: bool = False,
        choices: Iterable[str] = (),
        *,
        variants: Variants,
        embedding: str,
        tower: Container[str] = (),
    ) -> None:
        self._tower = tower
        self.variants = variants
        self._embedding = embedding
        self._choices = " ".join(sorted(choices)).encode()
        self.places = places
        self.twins = twins
        self.naming = naming
        self.weight_shapes = weight_shapes
        self.digests: dict[str, Digests] = {}
        self._compared = compared
        self._caller: Thread | None = None  # The thread of the latest hook or call.
        self._applied: list[Update] = []
        self._assemble: Assemble | None = None
        self.parts: dict[str, dict[str, Fused]] = {}
        """For each name that a tensor may have, the weights in it."""
        for name in [*places, *twins]:
            place = places[twins.get(name, name)]
            for part in filter(None, [Fused(name, place.shape, ()), place.fused]):
                self.parts.setdefault(part.name, {})[name] = part

    def load(self, tensors: Iterable[tuple[str, Values]]) -> None:
        for name, whole in tensors:
            own, self.digests[name] = self.cut(self.places[name], whole)
            self.places[name].load(own)
            del own, whole  # Before the next is read.

    def cut(self, place: Weight, whole: Values) -> tuple[Values, Digests]:
        """This rank's slice, as it is loaded."""
        own = _as_loaded(place, select(whole, place.own))
        hashed = digest(own)
        beyond = self._compared and place.own
        return own, Digests(hashed, digest(_as_loaded(place, whole)) if beyond else hashed)

    def note_provided(self, checkpoint: Reader, exact: bool) -> None:
        """Digest what plugins hold. Only if `exact` is it read, and comparable across machines."""
        for name, place in self.places.items():
            if place.provided and (file := checkpoint.stored[name].file):
                hashed, status = xxhash.xxh3_128(), file.stat()
                for values in checkpoint.stream(name) if exact else ():
                    hashed.update(bytes_of(values.to(place.dtype)))
                if not exact:
                    hashed.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ino}".encode())
                self.digests[name] = Digests(hashed.digest(), hashed.digest())

    def digest(self, *, split: bool = True) -> str:
        """Of this rank's values; without `split`, only of those that every rank holds."""
        names = [
            name
            for name, place in self.places.items()
            if split or not (place.own or place.provided)
        ]
        return self._combine(self.digests[name].own for name in names)

    def unsharded_digest(self) -> str:
        return self._combine(self.digests[name].whole for name in self.places)

    def _combine(self, digests: Iterable[bytes]) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join([self._choices, *digests]))

    @contextmanager
    def collecting(self, updates: list["Update"], assemble: Assemble) -> Iterator[None]:
        """Add to `updates` those that this thread applies. An abandoned call can then load none."""
        self._caller, self._applied, self._assemble = current_thread(), updates, assemble
        try:
            yield
        finally:
            if self._applied is updates:
                self._caller, self._applied = None, []

    @property
    def applied(self) -> list["Update"]:
        if self._caller is not current_thread():
            raise RuntimeError("weights can be loaded only on the thread of a hook or a call")
        return self._applied

    def parts_of(self, name: str) -> Mapping[str, Fused]:
        """The weights in a checkpoint's tensor. There are none in one that the family skips."""
        if (known := self.naming(name)) is None:
            return {}
        if known not in self.parts:
            hint = suggest(name, self.weight_shapes)
            raise RequestError(f"the model has no weight {name!r}{hint}")
        return self.parts[known]

    def place_of(self, name: str) -> Weight:
        return self.places[self.twins.get(name, name)]

    def get_parameter(self, name: str) -> Tensor:
        assemble = self._assemble
        if self._caller is not current_thread() or not assemble:
            raise RuntimeError("weights can be read only on the thread of a hook or a call")
        parts = [(self.place_of(weight), part) for weight, part in self.parts_of(name).items()]
        return read_parameter(name, parts, assemble)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name in self.weight_shapes:
            weights = self.parts.get(self.naming(name) or "")  # A bias of zeros may have no place.
            if weights and not any(self.place_of(weight).provided for weight in weights):
                yield name, self.get_parameter(name)

    def new_update(self) -> "Update":
        return Update(self)

    def load_weights(
        self, weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
    ) -> set[str]:
        earlier = self.applied  # One file serves a call that loads a tensor at a time.
        update, names = Update(self, earlier[-1].spool if earlier else None), set()
        for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
            update.add(name, tensor)
            names.add(name)
        update.apply()
        return names

    @property
    def variant_names(self) -> Sequence[str]:
        return list(self.variants.names)

    def add_variant(self, name: str, matrices: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        if not (name and isinstance(name, str)):
            raise RequestError(f"a variant needs a name, and not {name!r}")
        self._name(
            name, stage_variant(matrices, self._varied, self.places.values(), self.variants.ops)
        )

    def remove_variant(self, name: str) -> None:
        self._name(name, None)

    def _name(self, name: str, variant: Variant | None) -> None:
        if not self.applied:
            Update(self).apply()
        self.applied[0].variants[name] = variant

    def _varied(self, name: str) -> tuple[str, Weight] | None:
        for known in self.parts_of(name):
            if known == self._embedding:
                raise RequestError(f"{name} cannot vary: it is the token embedding")
            return None if known in self._tower else (known, self.place_of(known))
        return None


def _as_loaded(place: Weight, values: Values) -> Values:
    if isinstance(values, Tensor) or not place.packs:
        return dequantize(values, place.dtype).cpu().contiguous()
    return values


class Spool:
    """A temporary file, which is closed with the last update that uses it."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class Staged(NamedTuple):
    offset: int
    shape: torch.Size
    digests: Digests


class Update:
    """Implements `hookspecs.WeightUpdate`."""

    def __init__(self, weights: Weights, spool: Spool | None = None) -> None:
        self.staged: dict[str, Staged] = {}
        self.variants: dict[str, Variant | None] = {}
        """By name: those to add, and None for those to remove."""
        self.weights = weights
        self.twin_digests: dict[str, Digests] = {}
        self.spool = spool or Spool()
        self._file = self.spool.file
        self._parts, self._place = weights.parts_of, weights.place_of

    def check(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        for weight, part in self._parts(name).items():
            self._require_own(weight)
            if tuple(shape) != part.shape:
                raise RequestError(
                    f"{name} has shape {tuple(shape)}, but the model's is {part.shape}"
                )
            if dtype not in (types := self._place(weight).stored_types):
                raise RequestError(f"{name} is {dtype}; weights must be {spell(types)}")

    def add(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise RequestError(f"{name} is a {type(tensor).__name__}, not a tensor")
        self.check(name, tensor.shape, tensor.dtype)
        for weight, part in self._parts(name).items():
            whole = dequantize(within(tensor.detach(), part))
            check_values(name, self._place(weight), whole, RequestError)
            self._stage(weight, whole)

    def add_folder(self, folder: Path) -> None:
        for name in self.weights.places:
            self._require_own(name)
        try:
            checkpoint = Reader(TensorFiles(folder), self.weights.naming)
            twins = {name: self._place(name) for name in self.weights.twins if name in checkpoint}
            for name, whole in checkpoint.read({**self.weights.places, **twins}):
                self._stage(name, dequantize(whole))
        except ConfigError as error:
            raise RequestError(str(error)) from None

    def apply(self) -> None:
        self.weights.applied.append(self)

    def load(self) -> None:
        """Only one tensor is mapped at a time, so the file never counts as a second copy."""
        for name, (offset, shape, hashed) in self.staged.items():
            place, skipped = self._place(name), offset % mmap.ALLOCATIONGRANULARITY
            own = torch.empty(shape, dtype=place.dtype)
            if own.numel():
                pages = mmap.mmap(
                    self._file.fileno(), skipped + own.nbytes, offset=offset - skipped
                )
                own = torch.frombuffer(pages, dtype=own.dtype, offset=skipped).view(shape)
            place.load(own)
            self.weights.digests[name] = hashed
        for name, variant in self.variants.items():
            self.weights.variants.name(name, variant)

    def _require_own(self, name: str) -> None:
        if self._place(name).provided:
            raise RequestError(f"{name} is held by a plugin, and changes only with a restart")
        if self._place(name).packed_bytes:
            raise RequestError(f"{name} is quantized, and changes only with a restart")

    def _stage(self, name: str, whole: Tensor) -> None:
        own, digests = self.weights.cut(self._place(name), whole)
        assert isinstance(own, Tensor)
        if name in self.weights.twins:
            self.twin_digests[name] = digests
            return
        end = self._file.seek(0, os.SEEK_END)
        offset = self._file.seek(end + -end % ALIGNMENT)
        self._file.write(bytes_of(own))
        self._file.flush()  # A full disk must show now, while nothing has changed.
        self.staged[name] = Staged(offset, own.shape, digests)


def require_tied(updates: Sequence[Update]) -> None:
    """Once a call has applied all of its updates, since a twin may come before or after."""
    for weights in {update.weights for update in updates}:
        staged = {name: each.digests for one in updates for name, each in one.staged.items()}
        digests = weights.digests | staged
        for twin, hashed in chain.from_iterable(one.twin_digests.items() for one in updates):
            if hashed != digests[name := weights.twins[twin]]:
                raise RequestError(f"{twin} differs from {name}, but this model ties them")
