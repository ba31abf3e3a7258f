"""Calls an engine's `generate` with only the keywords that its version has."""

import inspect
import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")


class GenerateAdapter(Generic[T]):
    """Inspects `generate` once, and from then on is called in its place.

        generate = GenerateAdapter(engine.generate)
        generate(prompt, params, request_id, session_id="chat-7", priority=None)

    Positional arguments always pass. A keyword passes if it is accepted and is not None. The first
    time that one is dropped, its name is logged; its value never is. Whatever `generate` raises
    goes to the caller, and nothing is tried twice.

    A `generate` with `**kwargs` accepts every keyword, and one with no readable signature accepts
    none. Where that is wrong, as for a proxy of an older engine, `accepts` names the keywords.
    """

    def __init__(self, generate: Callable[..., T], accepts: Collection[str] | None = None) -> None:
        if not callable(generate):
            raise TypeError(f"generate must be callable, not a {type(generate).__name__}")
        if isinstance(accepts, str):
            raise TypeError(f"accepts must be a collection of names, such as [{accepts!r}]")
        self._generate = generate
        self._accepted = _keywords_of(generate) if accepts is None else frozenset(accepts)
        self._dropped: set[str] = set()

    def accepts(self, keyword: str) -> bool:
        return self._accepted is None or keyword in self._accepted

    def __call__(self, /, *arguments: object, **keywords: object) -> T:
        given = {name: value for name, value in keywords.items() if value is not None}
        passed = {name: value for name, value in given.items() if self.accepts(name)}
        for name in sorted(given.keys() - passed.keys() - self._dropped):
            self._dropped.add(name)
            logger.warning("The engine's generate does not take %s; requests go without it", name)
        return self._generate(*arguments, **passed)


def _keywords_of(function: Callable[..., object]) -> frozenset[str] | None:
    """The keywords that `function` takes, or None for any.

    It is read a layer at a time, since a decorator may take more or fewer than what it wraps.
    """
    inner = (
        function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    )
    try:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return _keywords_of(inner) if inner else frozenset()
    own = frozenset(
        p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    )
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        return own
    if inner is None and inspect.isfunction(type(function).__call__):
        inner = type(function).__call__
    further = _keywords_of(inner) if inner else None
    return None if further is None else own | further
