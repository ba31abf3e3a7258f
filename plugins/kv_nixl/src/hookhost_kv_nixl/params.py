"""`kv_transfer_params`. Any client can send them, so they only name a peer and a lease."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from hookhost_kv_nixl.options import Address, NixlOptions
from hookspecs import RequestError

FIELD = "kv_transfer_params"

Name = Annotated[str, Meta(max_length=256)]
BlockId = Annotated[int, Meta(ge=0)]


class Params(Struct, frozen=True, kw_only=True):
    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_engine_id: Name | None = None
    remote_block_ids: list[BlockId | list[BlockId]] | None = None
    """Routers expect them. Decode asks the owner, and never reads by these."""
    remote_host: Name | None = None
    remote_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    remote_request_id: Name | None = None


class Source(NamedTuple):
    peer: Address
    engine_id: str
    token: str


class Wish(NamedTuple):
    export: bool
    source: Source | None


def read_params(fields: Mapping[str, Any], options: NixlOptions) -> Wish:
    try:
        params = msgspec.convert(fields.get(FIELD), Params | None) or Params()
    except msgspec.ValidationError as error:
        raise _refusal(str(error)) from None
    if params.do_remote_decode and not options.side_channel:
        raise _refusal("do_remote_decode needs a server with --nixl-side-channel")
    if not params.do_remote_prefill:
        return Wish(bool(params.do_remote_decode), None)

    for name in ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"):
        if getattr(params, name) is None:
            raise _refusal(f"do_remote_prefill needs {name}")
    if (peer := Address.of(params.remote_host or "", params.remote_port or 0)) not in options.peers:
        raise _refusal(f"{str(peer)!r} is not among this server's --nixl-peers")
    source = Source(peer, params.remote_engine_id or "", params.remote_request_id or "")
    return Wish(bool(params.do_remote_decode), source)


def _refusal(problem: str) -> RequestError:
    return RequestError(f"{FIELD}: {problem}", FIELD)
