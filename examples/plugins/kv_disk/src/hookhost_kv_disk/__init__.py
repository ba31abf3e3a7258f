"""A KV connector that keeps prefixes on disk across restarts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

import hookspecs
from hookhost_kv_disk.connector import DiskConnector
from hookspecs import (
    CacheLayout,
    ConfigError,
    Count,
    EngineContext,
    KVConnector,
    KVTransport,
    Plugin,
    WorkerContext,
    hookimpl,
    option,
)

if TYPE_CHECKING:
    from torch import Tensor


class Options(hookspecs.Options, frozen=True):
    kv_disk_path: Annotated[Path | None, option("The folder that keeps the KV. Required.")] = None
    kv_disk_mb: Annotated[Count, option("Most MiB of files for each rank.")] = 4096
    kv_disk_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=3600)],
        option("Seconds after which the disk counts as stuck, and prompts are computed instead."),
    ] = 10.0


class KVDisk(Plugin):
    """Keep the KV of prompts on disk, across restarts."""

    requires_api = (1, 1)
    Options = Options

    @hookimpl
    def host_check_config(self) -> None:
        if self.options.kv_disk_path is None:
            raise ConfigError("--kv-disk-path must name the folder that keeps the KV")

    @hookimpl
    def host_kv_transport(
        self, worker: WorkerContext, layout: CacheLayout, caches: Mapping[str, Tensor]
    ) -> KVTransport:
        # Every process imports this module, and only the workers should pay for torch.
        from hookhost_kv_disk.transport import DiskTransport

        if any(group.kind == "recurrent" for group in layout.groups):
            raise ConfigError("this model has recurrent state, which is not kept on disk")
        return DiskTransport(
            worker, self.options.kv_disk_path, caches, self.options.kv_disk_timeout
        )

    @hookimpl
    def host_kv_connector(
        self, engine: EngineContext, layout: CacheLayout, handshakes: Sequence[bytes]
    ) -> KVConnector:
        return DiskConnector(
            engine.fingerprint,
            layout.tokens_per_block,
            handshakes,
            limit_bytes=self.options.kv_disk_mb * 2**20,
            timeout_seconds=self.options.kv_disk_timeout,
        )
