"""What a JSON Schema allows, for arguments that are not written as JSON."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

TYPES = "object", "array", "string", "number", "boolean", "null"
TYPE_OF = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
NOTES = {"$comment", "$defs", "$schema", "default", "description", "examples", "title"}
BOUNDS: Mapping[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not value % step,
}
MAX_STEPS = 4096

Branch = Mapping[str, Any]


class Unsupported(ValueError):
    """A schema that cannot be enforced. The message names the keyword."""


class Schema:
    """A part of a tool's schema, with the whole for its references."""

    def __init__(self, node: Any, root: Any = None) -> None:
        self.node = node
        self.root = node if root is None else root

    def part(self, node: Any) -> "Schema":
        return Schema(node, self.root)

    def branches(self, exact: bool = True) -> list[Branch]:
        """Its alternatives. Each has one `type`, and no references or combinators at its top.

        Without `exact`, they may allow more than the schema does.
        """
        found: list[Branch] = []
        pending: list[tuple[Any, frozenset[str]]] = [(self.node, frozenset())]
        for _ in range(MAX_STEPS):
            if not pending:
                return found
            node, seen = pending.pop()
            match node:
                case False:
                    pass
                case True:
                    pending.append(({}, seen))
                case {"$ref": str(path), **rest}:
                    if path not in seen:  # A cycle adds no alternative.
                        pending.append((_both(rest, self._target(path), exact), seen | {path}))
                case {"allOf": [first, *others], **rest}:
                    rest |= {"allOf": others} if others else {}
                    pending.append((_both(rest, first, exact), seen))
                case {"anyOf": [*options], **rest} | {"oneOf": [*options], **rest}:
                    if exact and "anyOf" not in node and "discriminator" not in rest:
                        raise Unsupported("oneOf is not supported; write anyOf in its place")
                    pending += [(_both(rest, one, exact), seen) for one in reversed(options)]
                case {}:
                    found += _by_type(node)
                case _:
                    raise Unsupported("a schema must be an object or a boolean")
        raise Unsupported("it has too many alternatives")

    @cached_property
    def allowed(self) -> list[Branch]:
        """As `branches`, for reading. A schema that is malformed allows anything."""
        with suppress(ValueError, TypeError):
            return self.branches(exact=False)
        return _by_type({})

    @cached_property
    def properties(self) -> dict[str, "Schema"]:
        options: dict[str, list[Any]] = {}
        for branch in self.allowed:
            listed = branch.get("properties")
            for key, node in listed.items() if isinstance(listed, Mapping) else ():
                options.setdefault(key, []).append(node)
        return {key: self.part({"anyOf": nodes}) for key, nodes in options.items()}

    def property(self, key: str) -> "Schema":
        others = [branch.get("additionalProperties") or {} for branch in self.allowed]
        return self.properties.get(key) or self.part({"anyOf": others})

    def standalone(self, branch: Branch) -> dict[str, Any]:
        """A branch with copies of all that it refers to."""
        paths: list[str] = []

        def copy(node: Any) -> Any:
            if isinstance(node, list):
                return [copy(item) for item in node]
            if not isinstance(node, Mapping):
                return node
            own = {k: v if k in ("const", "enum") else copy(v) for k, v in node.items()}
            if isinstance(path := own.get("$ref"), str):
                paths.extend({path} - {*paths})
                own["$ref"] = f"#/$defs/{paths.index(path)}"
            return own

        whole = copy({key: value for key, value in branch.items() if key not in NOTES})
        for number, path in enumerate(paths):  # It grows meanwhile.
            whole.setdefault("$defs", {})[str(number)] = copy(self._target(path))
        return dict(whole)

    def _target(self, path: str) -> Any:
        first, *steps = unquote(path).split("/")
        with suppress(LookupError, TypeError, ValueError):
            node = {"#": self.root}[first]
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
            return node
        raise Unsupported(f"$ref {path!r} is not in the schema")


def fits(value: object, branch: Branch) -> bool:
    """Whether the value has the branch's type, is among its `enum`, and is within its bounds."""
    kind = TYPE_OF.get(type(value), "number")
    if kind != branch["type"] and (type(value), branch["type"]) != (int, "integer"):
        return False
    limits = {key: branch[key] for key in BOUNDS if kind == "number" and key in branch}
    with suppress(TypeError, ArithmeticError):
        within = all(BOUNDS[key](value, limit) for key, limit in limits.items())
        return within and value in branch.get("enum", [value])
    return False


def _both(outer: Mapping[Any, Any], inner: Any, exact: bool) -> Any:
    """The schema of what matches two schemas."""
    if not isinstance(inner, Mapping):
        return outer if inner is True else inner
    merged = {**outer, **inner}
    for key in outer.keys() & inner.keys() - NOTES:
        if key == "required":
            merged[key] = [*outer[key], *inner[key]]
        elif key == "properties" and not {*outer[key]} & {*inner[key]}:
            merged[key] = {**outer[key], **inner[key]}
        elif exact and (outer[key] != inner[key]):
            raise Unsupported(f"{key} is both beside and inside a $ref, allOf or anyOf")
    return merged


def _by_type(node: Branch) -> list[Branch]:
    return list(_each_type({**node, "enum": [node["const"]]} if "const" in node else node))


def _each_type(node: Branch) -> Iterator[Branch]:
    kinds = node.get("type", TYPES)
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind not in (*TYPES, "integer"):
            raise Unsupported(f"there is no type {kind!r}")
        branch = {**node, "type": kind}
        if "enum" not in node:
            yield branch
        elif values := [value for value in node["enum"] if fits(value, branch)]:
            yield branch | {"enum": values}
