"""hookhost: an LLM inference engine whose scheduler, API and workers take plugins."""

from importlib import import_module
from typing import TYPE_CHECKING

from hookspecs import SamplingParams, StructuredOutputs

if TYPE_CHECKING:
    from host.llm import LLM, CompletionOutput, RequestOutput

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams", "StructuredOutputs"]


def __getattr__(name: str) -> object:
    # Loaded on first use: the engine's process and most commands need none of it.
    if name in __all__:
        return getattr(import_module("host.llm"), name)
    raise AttributeError(f"module 'host' has no attribute {name!r}")
