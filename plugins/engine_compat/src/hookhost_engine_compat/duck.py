"""Another engine's objects, whose methods may be sync, async or missing."""

import inspect
from typing import Any


async def settle(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def call_if_present(target: object, method: str, *arguments: object) -> Any:
    function = getattr(target, method, None)
    return await settle(function(*arguments)) if function else None


def is_a(error: BaseException, class_name: str) -> bool:
    """`isinstance` for vLLM's errors, without importing vLLM."""
    return any(kind.__name__ == class_name for kind in type(error).__mro__)


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")
