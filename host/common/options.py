"""Reads and checks `hookspecs.Options` structs, whatever their values came from."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import msgspec
from msgspec import inspect

from hookspecs import ConfigError, Options
from hookspecs.validation import suggest

LISTS = (inspect.ListType, inspect.VarTupleType, inspect.SetType, inspect.FrozenSetType)
T = TypeVar("T", bound=Options)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _members(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _members(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [member for part in kind.types for member in _members(part)]
    return [] if isinstance(kind, inspect.NoneType) else [kind]


def _in_words(kind: inspect.Type) -> str:
    """Empty for a type that msgspec's own message describes better."""
    match kind:
        case inspect.LiteralType():
            return " or ".join(map(str, kind.values))
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType(pattern=None, max_length=None, min_length=None | 1 as least):
            return "text that is not empty" if least else "text"
        case inspect.IntType(multiple_of=None) | inspect.FloatType(multiple_of=None):
            bounds = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
            limits = " and ".join(
                f"{word} {at}" for word, at in bounds.items() if at not in (None, 2**31)
            )
            number = "a whole number" if isinstance(kind, inspect.IntType) else "a finite number"
            return f"{number} that is {limits}" if limits else number
    return ""


def decode_path(kind: type, value: object) -> Path:
    if kind is Path and isinstance(value, str | Path):
        return Path(value)
    raise TypeError(f"Expected `{kind.__name__}`, got `{type(value).__name__}`")


@dataclass(frozen=True)
class Option:
    """One field of an options struct."""

    name: str
    type: Any
    default: Any
    help: str
    changes_results: bool

    @property
    def members(self) -> list[inspect.Type]:
        """The kinds of value that it takes, apart from None."""
        return _members(inspect.type_info(self.type))

    @property
    def choices(self) -> list[str]:
        literals = [kind for kind in self.members if isinstance(kind, inspect.LiteralType)]
        return [str(value) for literal in literals for value in literal.values]

    def takes_only(self, *kinds: type[inspect.Type]) -> bool:
        return all(isinstance(member, kinds) for member in self.members)

    def convert(self, value: object) -> Any:
        if isinstance(value, str) and self.takes_only(*LISTS):
            value = split_list(value)
        try:
            if isinstance(value, float) and not math.isfinite(value):
                raise msgspec.ValidationError("Expected a finite number")
            return msgspec.convert(value, self.type, dec_hook=decode_path)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"{flag(self.name)} {value!r}: {self._explain(value, error)}"
            ) from None

    def _explain(self, value: object, error: Exception) -> str:
        if isinstance(value, str):
            with suppress(ValueError):
                msgspec.convert(msgspec.json.decode(value), self.type, dec_hook=decode_path)
                return f"this is text; write {value} without quotes"
        kinds = [_in_words(member) for member in self.members]
        if not all(kinds):
            return str(error)
        return f"expected {', or '.join(kinds)}{suggest(str(value).lower(), self.choices)}"


def options_of(kind: type[Options]) -> dict[str, Option]:
    found = {}
    for field in msgspec.structs.fields(kind):
        if field.required:
            raise ConfigError(f"the option {field.name} needs a default")
        notes = get_args(field.type)[1:] if get_origin(field.type) else ()
        metas = [note for note in notes if isinstance(note, msgspec.Meta)]
        found[field.name] = Option(
            field.name,
            field.type,
            field.default_factory() if field.default is msgspec.NODEFAULT else field.default,
            help=" ".join(meta.description for meta in metas if meta.description),
            changes_results=any((meta.extra or {}).get("changes_results") for meta in metas),
        )
    return found


def build_options(kind: type[T], values: Mapping[str, object]) -> T:
    known = options_of(kind)
    try:
        return kind(**{name: known[name].convert(value) for name, value in values.items()})
    except (ValueError, TypeError) as error:  # From its __post_init__.
        raise ConfigError(str(error)) from None
