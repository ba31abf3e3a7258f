"""Adds a plugin's name to errors from its hooks, and from the objects that they return."""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from hookspecs import (
    ConfigError,
    EmbeddingProvider,
    EngineError,
    Generate,
    GenerateOutput,
    GenerateRequest,
    RequestError,
)
from hookspecs.models import Network, StateGroup
from hookspecs.validation import describe

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

T = TypeVar("T")

FAULTS = (Exception, SystemExit)
"""What a plugin's code may raise. Its `sys.exit` is a bug like any other."""


class PluginError(RuntimeError):
    """A plugin's bug, which its message names, and which ends one request."""


@contextmanager
def blame(name: str, activity: str) -> Iterator[None]:
    """For start-up, where any error is fatal."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"plugin {name}: {error}") from None
    except FAULTS as error:
        logger.exception("Plugin %s failed in %s", name, activity)
        raise ConfigError(_accusation(name, activity, error)) from error


@contextmanager
def blame_request(name: str, activity: str, *meant: type[Exception]) -> Iterator[None]:
    """For one request. Deliberate errors, and those from inner wrappers, pass unchanged."""
    passing: tuple[type[Exception], ...] = RequestError, EngineError, PluginError, *meant
    try:
        yield
    except passing:
        raise
    except FAULTS as error:
        raise PluginError(_accusation(name, activity, error)) from error


def blamed_generate(name: str, activity: str, generate: Generate) -> Generate:
    async def blamed(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
        with blame_request(name, activity):
            outputs, finished = generate(request), False
            try:
                async for output in outputs:
                    if not isinstance(output, GenerateOutput):
                        raise TypeError(f"it yielded {output!r}, and not a GenerateOutput")
                    finished = finished or output.finish_reason is not None
                    yield output
            finally:
                if isinstance(outputs, AsyncGenerator):
                    await outputs.aclose()
            if not finished:
                raise RuntimeError("its stream ended without a finish_reason")

    return blamed


def surviving(name: str, activity: str, listener: Callable[[T], object]) -> Callable[[T], None]:
    """A listener that fails once tends to fail every time, so each kind of error is logged once."""
    logged: set[type] = set()

    def listen(event: T) -> None:
        try:
            listener(event)
        except FAULTS as error:
            if type(error) not in logged:
                logged.add(type(error))
                logger.exception("Plugin %s failed in %s", name, activity)

    return listen


def find_exposed(exposed: Mapping[str, T], name: str, where: str) -> T:
    """`name` is a plugin's, a dot, and the function's."""
    if name not in exposed:
        plugin, _, function = name.partition(".")
        own = [one.partition(".")[2] for one in exposed if one.startswith(f"{plugin}.")]
        problem = f"plugin {plugin} has not exposed {function!r} in {where}"
        raise RequestError(f"{problem}; it has exposed {', '.join(own) or 'nothing'}", status=500)
    return exposed[name]


def require_methods(name: str, answer: object, protocol: type) -> None:
    for method, wanted in vars(protocol).items():
        if callable(wanted) and method[0] != "_" and not callable(getattr(answer, method, None)):
            raise ConfigError(f"plugin {name}: its {protocol.__name__} needs a method {method}")


@contextmanager
def blame_network(name: str) -> Iterator[None]:
    """The host catches some of a network's errors by their type, so this only adds a note."""
    try:
        yield
    except Exception as error:
        error.add_note(f"(in the model of plugin {name})")
        raise


class BlamedNetwork:
    def __init__(self, name: str, network: Network) -> None:
        require_methods(name, network, Network)
        self._network = network
        self.forward = blame_network(name)(network.forward)
        self.logits = blame_network(name)(network.logits)
        if final_hidden := getattr(network, "final_hidden", None):
            self.final_hidden = blame_network(name)(final_hidden)

    @property
    def state_groups(self) -> Sequence[StateGroup]:
        return self._network.state_groups


class BlamedProvider:
    """An `EmbeddingProvider`, whose errors stop the engine."""

    def __init__(self, name: str, provider: EmbeddingProvider) -> None:
        self._name = name
        self._provider = provider

    def prefetch(self, row_ids: Tensor) -> None:
        self._call("prefetch", row_ids)

    def gather_into(self, out: Tensor) -> None:
        self._call("gather_into", out)

    def _call(self, method: str, tensor: Tensor) -> None:
        try:
            getattr(self._provider, method)(tensor)
        except EngineError as error:
            raise EngineError(f"plugin {self._name}: {error}") from None
        except FAULTS as error:
            logger.exception("Plugin %s failed in %s", self._name, method)
            raise EngineError(_accusation(self._name, method, error)) from error


def _accusation(name: str, activity: str, error: BaseException) -> str:
    return f"plugin {name} failed in {activity}: {describe(error)}"
