"""The plugin's flags."""

import ipaddress
import re
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from hookspecs import Options, option

Seconds = Annotated[float, Meta(gt=0, le=86_400)]


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> "Address":
        """Addresses are compared as text, so that no name of a client's is ever looked up."""
        host = host.lower().strip("[]")
        return cls("127.0.0.1" if host == "localhost" else host, port)

    @classmethod
    def parse(cls, text: str, flag: str) -> "Address":
        found = re.fullmatch(r"([\w.-]+|\[[\w:]+\]):(\d{1,5})", text.strip(), re.ASCII)
        if not found or not 0 < int(found[2]) < 65536:
            raise ValueError(f"{flag} {text!r} is not HOST:PORT")
        if (address := cls.of(found[1], int(found[2]))).host in ("0.0.0.0", "::"):
            raise ValueError(f"{flag} {text} needs the one address that other servers reach")
        return address

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class NixlOptions(Options, frozen=True):
    nixl_side_channel: Annotated[
        str | None, option("HOST:PORT at which decode servers reach this one. Needed to prefill.")
    ] = None
    nixl_peers: Annotated[
        tuple[str, ...],
        option("The side channels that this server may read from. Needed to decode."),
    ] = ()
    nixl_num_threads: Annotated[
        Annotated[int, Meta(ge=0, le=64)],
        option("Threads that post a read of over 1,024 descriptors in parallel."),
    ] = 4
    nixl_lease_seconds: Annotated[
        Seconds, option("How long prefill keeps KV for a decode server that is silent.")
    ] = 30.0
    nixl_read_timeout: Annotated[Seconds, option("Seconds after which a read has failed.")] = 10.0
    kv_load_failure_policy: Annotated[
        Literal["recompute", "fail"], option("What decode does when it cannot get the KV.")
    ] = "recompute"

    def __post_init__(self) -> None:
        _ = self.side_channel, self.peers

    @property
    def side_channel(self) -> Address | None:
        text = self.nixl_side_channel
        return None if text is None else Address.parse(text, "--nixl-side-channel")

    @property
    def peers(self) -> list[Address]:
        return [Address.parse(text, "--nixl-peers") for text in self.nixl_peers]
