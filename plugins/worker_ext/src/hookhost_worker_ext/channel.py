"""The broadcast from a trainer, which is rank 0 of a gloo group of its own, to the workers.

For each `/update_weights`, every worker adds 1 to a counter in the group's store. The trainer then
broadcasts a digest of the announced names, dtypes and shapes, and then the tensors' bytes.
With the backend nccl, those bytes go through an NCCL group of the same ranks instead.
"""

import hashlib
import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

LISTENING = "listening"
PACKET_BYTES = 1 << 20


class Spec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def address_towards(host: str) -> str:
    """This machine's address on the way to `host`. No packet is sent."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _nccl_group(store: Any, rank: int, size: int) -> Any:
    if rank:  # Else a trainer's death would have torch's watchdog end the worker's process.
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = store.timeout
    return nccl(distributed.PrefixStore("nccl", store), rank, size, options)


class Channel:
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        address: str,
        packed: bool,
        gpu: torch.device | None = None,
    ) -> None:
        """It listens on `address`, and has the store's timeout. With a `gpu`, it uses NCCL."""
        self._store: distributed.Store = store
        self._packed = packed
        self._workers = size - 1
        self._timeout: timedelta = store.timeout
        gloo: Any = distributed.ProcessGroupGloo  # Its stubs lack the options and the collectives.
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], self._timeout
        self._group = gloo(store, rank, size, options)
        self._gpu, self._device = gpu, gpu or torch.device("cpu")
        self._carrier = _nccl_group(store, rank, size) if gpu else self._group

    def all_listen(self) -> bool:
        return self._store.add(LISTENING, 0) >= self._workers

    def send(self, specs: Sequence[Spec], tensors: Mapping[str, Tensor]) -> None:
        self._store.add(LISTENING, -self._workers)
        self._broadcast(self._group, _digest(specs))
        for packet in self._packets(specs):
            own = (tensors[spec.name].detach().to(self._device).contiguous() for spec in packet)
            parts = [tensor.view(-1).view(torch.uint8) for tensor in own]
            self._broadcast(self._carrier, torch.cat(parts) if parts[1:] else parts[0])

    def receive(self, specs: Sequence[Spec]) -> Iterator[tuple[str, Tensor]]:
        """Each tensor is valid only until the next."""
        self._store.add(LISTENING, 1)
        # gloo ends a process that is sent more bytes than it expects.
        if not torch.equal(self._broadcast(self._group, _digest(specs)), _digest(specs)):
            raise RuntimeError("the trainer sends other tensors than were announced")
        if self._gpu:  # A new thread is on GPU 0, and would make a context there for every rank.
            torch.cuda.set_device(self._gpu)
        # On a stream of its own, the wait for a trainer does not hold up the model's steps.
        with torch.cuda.stream(torch.cuda.Stream(self._gpu)) if self._gpu else nullcontext():
            yield from self._unpack(self._packets(specs))

    def _unpack(self, packets: Sequence[Sequence[Spec]]) -> Iterator[tuple[str, Tensor]]:
        sizes = [[spec.nbytes for spec in packet] for packet in packets]
        buffers = [
            torch.empty(max(map(sum, sizes)), dtype=torch.uint8, device=self._device)
            for _ in range(2)
        ]
        places = [buffers[index % 2][: sum(own)] for index, own in enumerate(sizes)]
        arrivals = (self._carrier.broadcast(place, 0, self._timeout) for place in places)
        arrival = next(arrivals)
        for packet, own, place in zip(packets, sizes, places, strict=True):
            arrival.wait()
            arrival = next(arrivals, None)  # It comes while the caller stores this one.
            for spec, part in zip(packet, place.split(own), strict=True):
                aligned = part.clone() if part.storage_offset() % spec.dtype.itemsize else part
                yield spec.name, aligned.view(spec.dtype).view(spec.shape)

    def _broadcast(self, group: Any, data: Tensor) -> Tensor:
        group.broadcast(data, 0, self._timeout).wait()
        return data

    def _packets(self, specs: Sequence[Spec]) -> list[list[Spec]]:
        """With `packed`, small neighbours share a broadcast."""
        packets: list[list[Spec]] = []
        room = 0
        for spec in specs:
            if spec.nbytes > room or not (packets and self._packed):
                packets.append([])
                room = PACKET_BYTES
            packets[-1].append(spec)
            room -= spec.nbytes
        return packets


def _digest(specs: Sequence[Spec]) -> Tensor:
    return torch.tensor([*hashlib.sha256(repr([*specs]).encode()).digest()], dtype=torch.uint8)
