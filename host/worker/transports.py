"""One rank's KV transports."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from hookspecs import CacheLayout, KVTransport, Shard
from hookspecs.models import StateGroup
from host.common.validation import sendable
from host.plugins.errors import FAULTS, blame
from host.plugins.manager import Plugins
from host.worker.orders import Transfer

logger = logging.getLogger(__name__)


def shards_of(groups: Sequence[StateGroup], rank: int, world_size: int) -> dict[str, Shard]:
    shards = {}
    for group in groups:
        total = group.shards or world_size
        shards[group.name] = Shard(rank * total // world_size, total, group.block.strips)
    return shards


def open_transports(
    plugins: Plugins,
    contexts: Mapping[str, object],
    layout: CacheLayout,
    caches: Mapping[str, Any],
    shards: Mapping[str, Shard],
) -> tuple[dict[str, KVTransport], dict[str, bytes]]:
    """The transports and their handshakes, by plugin."""
    transports, handshakes = {}, {}
    for name, context in contexts.items():
        found = plugins.call(
            name, "host_kv_transport", worker=context, layout=layout, caches=caches, shards=shards
        )
        if found is not None:
            with blame(name, "handshake"):
                transports[name], handshakes[name] = found, bytes(found.handshake())
    return transports, handshakes


def describe_failure(future: Future[None]) -> str | None:
    error = CancelledError() if future.cancelled() else future.exception()
    return None if error is None else sendable(str(error) or type(error).__name__)


def start_transfer(transports: Mapping[str, KVTransport], order: Transfer) -> Future[None]:
    if order.owner not in transports:
        missing: Future[None] = Future()
        problem = f"its connector gave a ticket to {order.kind}, but it has no host_kv_transport"
        missing.set_exception(RuntimeError(problem))
        return missing
    try:
        future: Future[None] = getattr(transports[order.owner], order.kind)(
            order.lease, order.ticket
        )
        if not isinstance(future, Future):
            raise TypeError(f"expected a concurrent.futures.Future, got {future!r}")
    except FAULTS as error:
        logger.exception("The KV transport of plugin %s failed in %s", order.owner, order.kind)
        future = Future()
        future.set_exception(error)
    return future
