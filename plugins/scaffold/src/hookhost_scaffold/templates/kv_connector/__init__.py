"""A hookhost plugin that keeps the latest prompts' KV in files, to load when they come again."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import msgpack

import hookspecs
from hookspecs import (
    CacheLayout,
    Count,
    EngineContext,
    Export,
    KVConnector,
    KVTransport,
    Lease,
    Load,
    Plugin,
    RequestView,
    WorkerContext,
    hookimpl,
    option,
)

if TYPE_CHECKING:
    from torch import Tensor


class StoreOptions(hookspecs.Options, frozen=True):
    my_plugin_prompts: Annotated[Count, option("How many prompts to keep.")] = 16
    my_plugin_folder: Annotated[
        Path | None, option("Where to keep them. Default: a temporary folder.")
    ] = None


class PromptStore(Plugin):
    """Keep the latest prompts' KV in files, to load when they come again."""

    requires_api = (1, 1)
    Options = StoreOptions
    options: StoreOptions

    @hookimpl
    def host_kv_connector(self, engine: EngineContext) -> KVConnector:
        return Connector(engine, self.options.my_plugin_prompts)

    @hookimpl
    def host_kv_transport(
        self, worker: WorkerContext, layout: CacheLayout, caches: Mapping[str, Tensor]
    ) -> KVTransport:
        folder = self.options.my_plugin_folder or worker.runtime_dir
        return Transport(worker, layout, caches, folder)


class Connector:
    """In the engine, it decides. Prompts take the slots in turn, and a ticket names one."""

    def __init__(self, engine: EngineContext, slots: int) -> None:
        self._engine = engine
        self._slots = slots
        self._exports = 0
        self._stored: dict[int, tuple[int, str]] = {}  # By slot, the tokens and their key.
        self._matched: dict[RequestView, tuple[int, int]] = {}  # The tokens and their slot.

    def match(self, request: RequestView) -> int:
        found = [
            (tokens, slot)
            for slot, (tokens, key) in self._stored.items()
            if tokens < len(request.request.prompt_token_ids) and key == self._key(request, tokens)
        ]
        self._matched[request] = max(found, default=(0, 0))
        return self._matched[request][0]

    def load(self, request: RequestView, lease: Lease) -> Load:
        tokens, slot = self._matched[request]
        return Load(ticket=msgpack.encode((slot, self._key(request, tokens))), timeout_seconds=30)

    def forget(self, request: RequestView, failure: str | None) -> None:
        _, slot = self._matched.pop(request)
        if failure:
            self._stored.pop(slot, None)

    def wants_export(self, request: RequestView) -> bool:
        return len(request.request.prompt_token_ids) > 1

    def export(self, request: RequestView, lease: Lease) -> Export | None:
        key = self._key(request, lease.end_token)
        if (lease.end_token, key) in self._stored.values():
            return None
        slot = self._exports % self._slots
        self._exports += 1
        self._stored[slot] = lease.end_token, key
        return Export(ticket=msgpack.encode((slot, key)))

    def _key(self, request: RequestView, tokens: int) -> str:
        """KV depends on the weights, and on the request's tokens, salt and variant."""
        content = self._engine.fingerprint(), request.prefix_digest(tokens)
        return hashlib.sha256(msgpack.encode(content)).hexdigest()


class Transport:
    """On each rank, it moves the blocks. It has one thread, so a load never passes its export."""

    def __init__(
        self, worker: WorkerContext, layout: CacheLayout, caches: Mapping[str, Tensor], folder: Path
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._rank = worker.rank
        self._layout = layout
        self._caches = caches
        self._thread = ThreadPoolExecutor(1)
        worker.defer(self._thread.shutdown)

    def handshake(self) -> bytes:
        return b""

    def load(self, lease: Lease, ticket: bytes) -> Future[None]:
        return self._thread.submit(self._read, lease, *msgpack.decode(ticket))

    def export(self, lease: Lease, ticket: bytes) -> Future[None]:
        return self._thread.submit(self._write, lease, *msgpack.decode(ticket))

    def _write(self, lease: Lease, slot: int, key: str) -> None:
        import torch  # Only a worker needs it.

        blocks = {name: self._caches[name][list(ids)] for name, ids in lease.block_ids.items()}
        torch.save((key, blocks), self._folder / f"{slot}.{self._rank}")

    def _read(self, lease: Lease, slot: int, key: str) -> None:
        import torch

        stored, blocks = torch.load(self._folder / f"{slot}.{self._rank}", weights_only=True)
        if stored != key:
            raise LookupError("the slot was reused, or the weights changed")
        # The lease leaves out the attention blocks that the prefix cache has.
        skipped = lease.start_token // self._layout.tokens_per_block
        for group in self._layout.groups:
            ids = list(lease.block_ids[group.name])
            first = skipped if group.kind == "attention" else 0
            self._caches[group.name][ids] = blocks[group.name][first : first + len(ids)]
