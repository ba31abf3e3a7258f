"""The API process's side, which the routes and `LLM` share."""

import asyncio
import itertools
import math
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from hookhost_worker_ext.bodies import InitInfo, Rpc, UpdateInfo, checked
from hookspecs import (
    ApiContext,
    Generate,
    GenerateOutput,
    GenerateRequest,
    RequestError,
)

RPC_SECONDS = 300
SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.001, 0.05


@dataclass
class OpenUpdate:
    id: int
    busy: bool = False
    begun: bool = False


class Control:
    def __init__(self, api: ApiContext, transfer_timeout: float) -> None:
        self.world_size = api.config.tensor_parallel_size
        self.weight_version = "0"
        self._api = api
        self._timeout = transfer_timeout
        self._ids = itertools.count()
        self._finished = 0
        self._open: OpenUpdate | None = None

    async def with_version(
        self, generate: Generate, request: GenerateRequest
    ) -> AsyncIterator[GenerateOutput]:
        """A request never spans two versions, so the one at its first output holds for all."""
        outputs, version = generate(request), None
        try:
            async for output in outputs:
                version = version or {"weight_version": self.weight_version}
                yield replace(output, extensions={**output.extensions, **version})
        finally:
            if isinstance(outputs, AsyncGenerator):
                await outputs.aclose()

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,  # noqa: ASYNC109
        args: Sequence[object] | None = None,
        kwargs: Mapping[str, object] | None = None,
    ) -> list[Any]:
        """Call an extension's public method on every rank, and return each one's result."""
        rpc = checked({"method": method, "args": args, "kwargs": kwargs, "timeout": timeout}, Rpc)
        call = {"method": rpc.method, "args": rpc.args or [], "kwargs": rpc.kwargs or {}}
        return await self._api.call_workers("rpc", call, timeout=rpc.timeout or RPC_SECONDS)

    async def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], weight_version: str | int | None = None
    ) -> None:
        """Load a safetensors folder, once the running requests have finished."""
        update = await self.start()
        await self.add(UpdateInfo(path=os.fspath(model_path)), update)
        await self.finish(weight_version, update)

    async def connect(self, info: InitInfo) -> None:
        if info.rank_offset + self.world_size > info.world_size:
            raise RequestError(
                f"world_size {info.world_size} leaves no room for {self.world_size} rank(s) "
                f"from rank_offset {info.rank_offset}"
            )
        await self._await(await self._begin("connect", info=info), self._timeout)

    async def start(self) -> OpenUpdate:
        """Begin an update. One that was never finished is dropped."""
        if kept := await self._api.call_engine("kept_requests"):
            problem = f"a pause keeps {kept} unfinished request(s), which would see both versions"
            raise RequestError(f"{problem}; resume, or pause with mode abort or wait", status=409)
        self._open = update = OpenUpdate(next(self._ids))
        await self._api.call_workers("start", {"update": update.id})
        return update

    async def add(self, info: UpdateInfo, update: OpenUpdate | None = None) -> None:
        with self._working_on(update) as update:
            try:
                if info.path:
                    job = await self._begin("read_folder", update=update.id, path=info.path)
                else:
                    job = await self._begin("receive", update=update.id, info=info)
                update.begun = True
                await self._await(job)
            except RequestError:
                if update.begun:  # What has come must not be served without the rest.
                    await self._drop(update)
                raise
            except asyncio.CancelledError:
                await self._drop(update)
                raise

    async def finish(self, version: str | int | None, update: OpenUpdate | None = None) -> None:
        with self._working_on(update) as update:
            try:
                await self._await(await self._begin("ping", update=update.id), self._timeout)
            except (RequestError, asyncio.CancelledError):
                await self._drop(update)
                raise
            applying = asyncio.create_task(self._apply(update, version))
            try:
                await asyncio.shield(applying)
            except asyncio.CancelledError:
                await self._withdraw(update, applying)
                raise

    async def _apply(self, update: OpenUpdate, version: str | int | None) -> None:
        await self._api.call_workers("apply", {"update": update.id}, drain=True)
        self._close(update)
        self._finished += 1
        self.weight_version = str(self._finished if version is None else version)

    async def _withdraw(self, update: OpenUpdate, applying: asyncio.Task[None]) -> None:
        """Replies come in order, so an update that was applied before the drop has been counted."""
        try:
            await self._drop(update)
        finally:
            applying.cancel()
            await asyncio.gather(applying, return_exceptions=True)

    @contextmanager
    def _working_on(self, update: OpenUpdate | None) -> Iterator[OpenUpdate]:
        if not (update := update or self._open):
            raise RequestError("no update is open; POST /start_weight_update first", status=409)
        if update.busy:
            raise RequestError("an earlier call of this update has not returned", status=409)
        update.busy = True
        try:
            yield update
        finally:
            update.busy = False

    def _close(self, update: OpenUpdate) -> None:
        if self._open is update:
            self._open = None

    async def _drop(self, update: OpenUpdate) -> None:
        self._close(update)
        await self._api.call_workers("discard", {"update": update.id})

    async def _begin(self, name: str, **arguments: object) -> int:
        """The workers wait for a trainer in the background, so that requests are still served."""
        await self._api.call_workers(name, {"job": (job := next(self._ids)), **arguments})
        return job

    async def _await(self, job: int, seconds: float = math.inf) -> None:
        deadline, pause = time.monotonic() + seconds, SHORTEST_POLL_SECONDS
        while not all(await self._api.call_workers("poll", {"job": job})):
            if time.monotonic() > deadline:
                raise RequestError(f"the trainer gave no answer in {seconds:g} s", status=504)
            await asyncio.sleep(pause := min(2 * pause, LONGEST_POLL_SECONDS))
