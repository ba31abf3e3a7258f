"""The engine's half: which requests to load and export, and the heartbeats for their leases."""

import hmac
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence

import msgspec
from msgspec import msgpack

from hookhost_kv_nixl import channel, wire
from hookhost_kv_nixl.holds import LONGEST_SECONDS, Holds
from hookhost_kv_nixl.options import NixlOptions
from hookhost_kv_nixl.params import FIELD, Params, Wish, read_params
from hookhost_kv_nixl.readers import Readers
from hookspecs import EngineContext, Export, Lease, Load, RequestView

HEARTBEAT_SECONDS = 0.2


def prompt_digest(view: RequestView) -> bytes:
    """Of the KV that is transferred, which is that of all of the prompt but its last token."""
    return view.prefix_digest(len(view.request.prompt_token_ids) - 1)


class Connector:
    def __init__(
        self, options: NixlOptions, engine: EngineContext, handshakes: Sequence[bytes]
    ) -> None:
        self._options = options
        self._engine = engine
        self._secret = secrets.token_bytes()
        self._notifier = channel.Notifier()
        self._wishes: dict[RequestView, Wish] = {}  # From a request's arrival until `forget`.
        self._readers = Readers()
        self._failures = engine.metrics.counter("nixl_num_failed_transfers", "Loads that failed.")
        endpoints = [msgpack.decode(one, type=wire.Endpoint) for one in handshakes if one]
        seconds, fingerprint = options.nixl_lease_seconds, engine.unsharded_fingerprint
        self._holds = Holds(seconds, endpoints, fingerprint, engine.clock, engine.metrics)
        if options.side_channel:
            channel.listen(options.side_channel, self._holds.answer, self._holds.expire)
        if options.peers:
            threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def match(self, request: RequestView) -> int:
        if self._wish(request).source and self._readers.join(self._key(request)):
            return len(request.request.prompt_token_ids) - 1
        return 0

    def load(self, request: RequestView, lease: Lease) -> Load:
        source = self._wish(request).source
        assert source
        peer, engine_id, token = source
        fingerprint = self._engine.unsharded_fingerprint()
        claim = wire.Claim(engine_id, token, prompt_digest(request), fingerprint)
        return Load(
            ticket=msgpack.encode(wire.Ticket(peer, claim)),
            timeout_seconds=self._options.nixl_read_timeout,
            required=self._options.kv_load_failure_policy == "fail",
        )

    def forget(self, request: RequestView, failure: str | None) -> None:
        self._failures.inc(failure is not None)
        if (wish := self._wishes.get(request)) and (source := wish.source):
            release = wire.Release(source.token, prompt_digest(request))
            for _ in range(self._readers.leave(self._key(request), failed=failure is not None)):
                self._notifier.send(source.peer, release)
        self._wishes.pop(request, None)

    def wants_export(self, request: RequestView) -> bool:
        return self._wish(request).export

    def export(self, request: RequestView, lease: Lease) -> Export:
        address = self._options.side_channel
        assert address
        # A reply has one set of parameters for all its choices. No other client can guess them.
        call = request.request.call_id or request.request.request_id
        token = hmac.digest(self._secret, call.encode(), "sha256").hex()[:32]
        params = Params(
            do_remote_decode=False,
            do_remote_prefill=True,
            remote_engine_id=self._holds.engine_id,
            remote_block_ids=[block for blocks in lease.block_ids.values() for block in blocks],
            remote_host=address.host,
            remote_port=address.port,
            remote_request_id=token,
        )
        done = self._holds.add(token, call, prompt_digest(request), lease)
        longest = max(LONGEST_SECONDS, self._options.nixl_lease_seconds) + 1
        fields = {FIELD: msgspec.to_builtins(params)}
        return Export(until=done, extensions=fields, timeout_seconds=longest)

    def _key(self, view: RequestView) -> Hashable:
        """The same for the choices of one prompt."""
        call = view.request.call_id or view.request.request_id
        return call, self._wish(view).source, prompt_digest(view)

    def _wish(self, request: RequestView) -> Wish:
        if request not in self._wishes:
            self._wishes[request] = read_params(request.request.extensions, self._options)
        return self._wishes[request]

    def _send_heartbeats(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            tokens = defaultdict(list)
            for _, source in list(self._wishes.values()):
                if source:
                    tokens[source.peer].append(source.token)
            for peer, own in tokens.items():
                self._notifier.send(peer, wire.Renew(own))
