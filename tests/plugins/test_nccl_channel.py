"""A weight update over NCCL, with a gloo group standing in for it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from hookhost_worker_ext.channel import Channel, Spec
from hookhost_worker_ext.receiver import Receiver
from hookspecs import RequestError

CPU = torch.device("cpu")


def test_tensors_go_through_nccl_and_only_the_digest_does_not(monkeypatch):
    carried, devices = [], []

    class Nccl:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            self.group = Channel(store, rank, size, "127.0.0.1", False)._group

        def broadcast(self, data, *more):
            carried.append(len(data))
            return self.group.broadcast(data, *more)

    monkeypatch.setattr(distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    tensors = {"a": torch.arange(3).half(), "b": torch.randn(2, 5)}
    specs = [Spec(name, tuple(t.shape), t.dtype) for name, t in tensors.items()]
    store = distributed.HashStore()

    def join(rank):
        return Channel(store, rank, 2, "127.0.0.1", packed=False, gpu=CPU)

    with ThreadPoolExecutor() as pool:
        sent = pool.submit(lambda: join(0).send(specs, tensors))
        received = {name: tensor.clone() for name, tensor in join(1).receive(specs)}
        sent.result()
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)
    assert sorted(carried) == [6, 6, 40, 40]
    assert devices == [CPU], "only the worker's thread moves to its GPU"


def test_a_server_on_the_cpu_refuses_it():
    with pytest.raises(RequestError, match="backend nccl needs a server with --device cuda"):
        Receiver(None, 0, CPU, 1).connect(0, {"backend": "nccl"})
