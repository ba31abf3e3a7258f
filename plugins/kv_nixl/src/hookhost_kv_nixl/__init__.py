"""A hookhost plugin that prefills on one server and decodes on another, over NIXL."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hookhost_kv_nixl.channel import Notifier
from hookhost_kv_nixl.connector import Connector
from hookhost_kv_nixl.options import NixlOptions
from hookhost_kv_nixl.params import read_params
from hookhost_kv_nixl.wire import Release
from hookspecs import (
    ApiContext,
    CacheLayout,
    EngineContext,
    Generate,
    GenerateOutput,
    GenerateRequest,
    KVConnector,
    KVTransport,
    Plugin,
    RequestError,
    Shard,
    WorkerContext,
    hookimpl,
)

if TYPE_CHECKING:
    from torch import Tensor


class KVNixl(Plugin):
    """Prefill on one server and decode on another, over NIXL."""

    requires_api = (1, 1)
    Options = NixlOptions
    options: NixlOptions

    @hookimpl
    def host_wrap_generate(self, api: ApiContext, generate: Generate) -> Generate:
        notifier = Notifier()
        api.defer(notifier.close)

        def release(body: Mapping[str, Any]) -> None:
            """A router never tells prefill that decode refused."""
            with suppress(RequestError):
                if source := read_params(body, self.options).source:
                    notifier.send(source.peer, Release(source.token, prompt=None))

        def checked(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
            read_params(request.extensions, self.options)
            return generate(request)

        api.on_refusal(release)
        return checked

    @hookimpl
    def host_kv_connector(self, engine: EngineContext, handshakes: Sequence[bytes]) -> KVConnector:
        return Connector(self.options, engine, handshakes)

    @hookimpl
    def host_kv_transport(
        self,
        worker: WorkerContext,
        layout: CacheLayout,
        caches: Mapping[str, "Tensor"],
        shards: Mapping[str, Shard],
    ) -> KVTransport:
        from hookhost_kv_nixl.transport import Transport  # Only a worker needs NIXL itself.

        return Transport(self.options, worker, layout, caches, shards)
