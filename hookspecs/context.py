"""What the host hands a plugin in each process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from hookspecs.config import Config

if TYPE_CHECKING:
    import torch
    from prometheus_client import Counter, Gauge, Histogram


class Metrics(Protocol):
    """Makes prometheus-client metrics that `/metrics` serves under the host's prefix."""

    def counter(self, name: str, help: str, labels: Sequence[str] = ()) -> Counter: ...

    def gauge(self, name: str, help: str, labels: Sequence[str] = ()) -> Gauge: ...

    def histogram(
        self, name: str, help: str, buckets: Sequence[float], labels: Sequence[str] = ()
    ) -> Histogram: ...


class Context(Protocol):
    """Bound to one plugin in one process."""

    @property
    def config(self) -> Config: ...

    @property
    def metrics(self) -> Metrics: ...

    @property
    def runtime_dir(self) -> Path:
        """A private folder that the plugin's processes share. It is removed at shutdown."""

    def defer(self, cleanup: Callable[[], object]) -> None:
        """Run `cleanup` at shutdown or after a failed start, the last deferred first."""

    def fail(self, reason: str) -> None:
        """Stop the server with an error. Safe from any thread, even while a step is stuck."""


class ApiContext(Context, Protocol):
    async def call_engine(self, name: str, /, **kwargs: object) -> Any:
        """Call what this plugin exposed in the engine. Values travel as MessagePack.

        A `RequestError` raised there is raised here; any other error becomes one with status 500.
        """


class EngineContext(Context, Protocol):
    def expose(self, name: str, function: Callable[..., object]) -> None:
        """Let this plugin's `call_engine` call `function`. It runs between two steps."""

    def clock(self) -> float:
        """Seconds on the clock of arrival times and step reports. Use no other."""


class WorkerContext(Context, Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...
