"""A worker's side of an update. Slow work runs in the background, and the API process polls it."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from threading import Thread
from typing import Any

import torch
from torch import distributed

from hookhost_worker_ext.channel import Channel, Spec, address_towards
from hookspecs import Model, RequestError, WeightUpdate


class Receiver:
    def __init__(self, model: Model, rank: int, device: torch.device, timeout: float) -> None:
        self._model = model
        self._rank = rank
        self._device = device
        self._timeout = timedelta(seconds=timeout)
        # Each holds only the latest, so a new trainer never waits for what a dead one left.
        self._updates: dict[int, WeightUpdate] = {}
        self._trainers: dict[int, Channel] = {}
        self._jobs: dict[int, Future[Any]] = {}
        self._channel: Future[Channel] = Future()

    def connect(self, job: int, info: dict[str, Any]) -> None:
        gpu = self._device if info["backend"] == "nccl" else None
        if gpu and gpu.type != "cuda":
            raise RequestError("backend nccl needs a server with --device cuda; use gloo")

        def join() -> Channel:
            host, size = info["master_address"], info["world_size"]
            address = address_towards(host)
            store = distributed.TCPStore(host, info["master_port"], timeout=self._timeout)
            rank = info["rank_offset"] + self._rank
            return Channel(store, rank, size, address, info["packed"], gpu)

        self._channel = self._begin(job, join)

    def start(self, update: int) -> None:
        self._updates = {update: self._model.new_update()}

    def receive(self, update: int, job: int, info: dict[str, Any]) -> None:
        staging, specs = self._find(update), []
        for name, dtype, shape in zip(
            info["names"], info["dtype_names"], info["shapes"], strict=True
        ):
            specs.append(Spec(name, tuple(shape), _dtype(name, dtype)))
            staging.check(*specs[-1])
        joined = self._channel
        if not joined.done() or joined.exception():
            problem = "no trainer is connected; POST /init_weight_transfer_engine first"
            raise RequestError(problem, status=409)

        self._trainers = {update: joined.result()}

        def receive() -> Channel:
            for name, tensor in joined.result().receive(specs):
                staging.add(name, tensor)
            return joined.result()

        self._channel = self._begin(job, receive)  # After a failure, the channel is out of step.

    def read_folder(self, update: int, job: int, path: str) -> None:
        staging = self._find(update)
        self._begin(job, lambda: staging.add_folder(Path(os.path.expanduser(path))))  # noqa: PTH111

    def ping(self, update: int, job: int) -> None:
        """A trainer that died between two broadcasts may have sent only some of its tensors."""
        self._find(update)
        trainer = self._trainers.get(update)
        self._begin(job, trainer.all_listen if trainer else lambda: None)

    def poll(self, job: int) -> bool:
        if not (work := self._jobs.get(job)):
            raise RequestError("a later call has taken this one's place", status=409)
        if (done := work.done()) and (error := work.exception()):
            raise error
        return done

    def discard(self, update: int) -> None:
        self._updates.pop(update, None)
        self._trainers.pop(update, None)

    def apply(self, update: int) -> None:
        self._find(update).apply()
        self.discard(update)

    def _find(self, update: int) -> WeightUpdate:
        if update not in self._updates:
            raise RequestError("this update was dropped; start another", status=409)
        return self._updates[update]

    def _begin(self, job: int, function: Callable[[], object]) -> Future[Any]:
        work: Future[Any] = Future()

        def run() -> None:
            try:
                work.set_result(function())
            except RequestError as error:
                work.set_exception(error)
            except Exception as error:
                problem = f"the transfer failed, and no weight has changed: {error}"
                work.set_exception(RequestError(problem, status=502))

        self._jobs = {job: work}
        Thread(target=run, daemon=True).start()
        return work


def _dtype(name: str, spelling: str) -> torch.dtype:
    dtype = vars(torch).get(spelling.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise RequestError(f"{name}: {spelling!r} is not a dtype")
    return dtype
