"""What the host hands a plugin in each process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from hookspecs.config import Config

if TYPE_CHECKING:
    import torch
    from prometheus_client import Counter, Gauge, Histogram

PauseMode = Literal["abort", "wait", "keep"]
"""What a pause does with running requests: end them, let them finish, or freeze them."""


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
    def config(self) -> Config:
        """In a worker, it is as given: `auto` and None are not yet replaced by what was chosen."""

    @property
    def metrics(self) -> Metrics: ...

    @property
    def runtime_dir(self) -> Path:
        """A private folder that the plugin's processes share. It is removed at shutdown."""

    def defer(self, cleanup: Callable[[], object]) -> None:
        """Run `cleanup` at shutdown or after a failed start, the last deferred first.

        In the engine and the workers, each runs on a thread of its own, and is abandoned after at
        most 5 seconds. An exception is logged. The teardown goes on, with the same exit status.
        """

    def fail(self, reason: str) -> None:
        """Stop the server with an error. Safe from any thread, even while a step is stuck.

        Once a shutdown has begun, it reports nothing.
        """


class ApiContext(Context, Protocol):
    async def call_engine(self, name: str, /, **kwargs: object) -> Any:
        """Call what this plugin exposed in the engine. Values travel as MessagePack.

        A `RequestError` raised there is raised here; any other error becomes one with status 500.
        """

    async def call_workers(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        timeout: float = 300,  # noqa: ASYNC109
        drain: bool = False,
    ) -> list[Any]:
        """Call what this plugin exposed on every rank, and return each one's result.

        If it raises or outlasts `timeout` seconds, a `RequestError` names the rank. With `drain`,
        running requests finish first and new ones wait; it is refused while a pause keeps some.
        """

    def on_refusal(self, listener: Callable[[Mapping[str, Any]], object]) -> None:
        """Call `listener` with the JSON body of each request that gets an error status.

        Wrappers never see one whose fields are wrong. Call this in a hook, and keep it quick.
        """


class EngineContext(Context, Protocol):
    def expose(self, name: str, function: Callable[..., object]) -> None:
        """Let this plugin's `call_engine` call `function`. It runs between two steps."""

    def clock(self) -> float:
        """Seconds on the clock of arrival times and step reports. Use no other."""

    def fingerprint(self) -> str:
        """A digest of the weights' current values, and of all else that decides the KV's bits.

        KV that was made under another fingerprint must not be used. It covers the host's version
        and the number of ranks, and a restart does not change it. Any thread may call it.
        """

    @property
    def kept_requests(self) -> int:
        """Unfinished requests that a pause has frozen. Weights cannot change while there are."""


class WorkerContext(Context, Protocol):
    """Only rank 0's metrics are served."""

    @property
    def rank(self) -> int: ...

    @property
    def local_rank(self) -> int:
        """Among the ranks on this machine."""

    @property
    def world_size(self) -> int: ...

    @property
    def device(self) -> torch.device:
        """It is chosen after `host_worker_prepare`, and until then this is the CPU."""

    @property
    def tp_group(self) -> torch.distributed.ProcessGroup | None:
        """With several ranks, torch.distributed's default group. The model uses another."""

    def expose(self, name: str, function: Callable[..., object]) -> None:
        """Let this plugin's `call_workers` call `function`, between two steps.

        It runs on a thread of its own. After its timeout it runs on, but can load no weights.
        """
