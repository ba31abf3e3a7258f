"""A hookhost plugin that records each rank's peak memory, and serves it on a route."""

import threading
from typing import TYPE_CHECKING, Annotated

import psutil
from msgspec import Meta

import hookspecs
from hookspecs import ApiContext, Plugin, WorkerContext, hookimpl, option

if TYPE_CHECKING:
    from fastapi import APIRouter


class MemoryWatch(Plugin):
    """Record each rank's peak memory, and serve it at /my_plugin/memory."""

    requires_api = (1, 0)

    class Options(hookspecs.Options, frozen=True):
        my_plugin_interval: Annotated[
            Annotated[float, Meta(gt=0, le=3600)], option("Seconds between two samples.")
        ] = 0.1

    options: Options
    peak = 0

    @hookimpl
    def host_worker_init(self, worker: WorkerContext) -> None:
        stopped = threading.Event()

        def watch() -> None:
            while not stopped.wait(self.options.my_plugin_interval):
                self.sample()

        thread = threading.Thread(target=watch, name="my_plugin", daemon=True)
        thread.start()
        # These run in reverse order, and also if a later step of the start-up fails.
        worker.defer(thread.join)
        worker.defer(stopped.set)
        worker.expose("memory", lambda: {"rank": worker.rank, "peak_bytes": self.sample()})

    @hookimpl
    def host_routes(self, api: ApiContext) -> "APIRouter":
        from fastapi import APIRouter  # Only the API's process needs it.

        router = APIRouter()

        @router.get("/my_plugin/memory")
        async def memory() -> list[dict[str, int]]:
            return await api.call_workers("memory")

        return router

    def sample(self) -> int:
        self.peak = max(self.peak, psutil.Process().memory_info().rss)
        return self.peak
