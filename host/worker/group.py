"""Joins the ranks with torch.distributed."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
from torch import Tensor, distributed

from hookspecs import ConfigError
from host.common.deadline import within
from host.models.parallel import Ranks
from host.worker.orders import PATIENCE_SECONDS, Place, RankLost

TIMEOUT = timedelta(seconds=PATIENCE_SECONDS)


@dataclass(frozen=True)
class _Gather:
    group: distributed.ProcessGroup

    def __call__(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.group.size())]
        try:
            distributed.all_gather(parts, tensor.contiguous(), self.group)
        except RuntimeError as error:
            raise RankLost(f"the ranks lost contact: {error}") from None
        return parts


def _interface(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise ConfigError(f"no network interface has the address {address}; set GLOO_SOCKET_IFNAME")


def join_group(place: Place, device: torch.device) -> Ranks:
    """Make the default process group, which is left to plugins, and one for the model alone."""
    if not place.meeting:
        return Ranks()
    meeting = place.meeting
    if "GLOO_SOCKET_IFNAME" not in os.environ:  # Else gloo listens wherever the host's name points.
        os.environ["GLOO_SOCKET_IFNAME"] = _interface(meeting.own_address)
    backend = "gloo"
    if device.type == "cuda":
        backend = "cpu:gloo,cuda:nccl"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=" + os.environ["GLOO_SOCKET_IFNAME"])
    listener: socket.socket | None = meeting.listener
    try:
        store = distributed.TCPStore(
            meeting.store_host,
            meeting.store_port,
            place.world_size,
            is_master=listener is not None,
            timeout=TIMEOUT,
            master_listen_fd=listener.detach() if listener else None,
        )
        distributed.init_process_group(
            backend, store=store, rank=place.rank, world_size=place.world_size, timeout=TIMEOUT
        )
        ranks = Ranks(place.rank, place.world_size, _Gather(distributed.new_group(timeout=TIMEOUT)))
    except RuntimeError as error:
        raise RankLost(f"the ranks could not form a process group: {error}") from None
    # If one failed and exited while another was still connecting, torch would print its own errors.
    barrier(ranks)
    return ranks


def barrier(ranks: Ranks) -> None:
    """It waits on a thread, since a stop could not interrupt a collective."""
    within(2 * PATIENCE_SECONDS, lambda: ranks.gather(torch.zeros(1)))
