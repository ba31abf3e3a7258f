"""Extensions as their authors write them. Each keeps a journal, a file for each rank."""

import asyncio
import functools
import multiprocessing
import os
import threading
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import distributed


def note(extension, event):
    with Path(os.environ["JOURNAL"], str(extension.rank)).open("a") as file:
        print(type(extension).__name__, event, file=file)


class Plain:
    def __init__(self):
        raise AssertionError("this never runs")

    def init_worker_extension(self):
        note(self, "init")

    def destroy_worker_extension(self):
        note(self, "destroy")


class A(Plain):
    def prepare_worker_extension(self):
        note(self, f"prepare, group {distributed.is_initialized()}")

    def init_worker_extension(self):
        self.buffer = torch.tensor([self.rank + 1])
        distributed.all_reduce(self.buffer)
        note(self, f"init, model {self.model_runner.model}")

    def worker_extension_model_loaded(self):
        note(self, f"loaded {len(self.model_runner.model.weight_shapes)}")

    def destroy_worker_extension(self):
        distributed.barrier()  # It ends only if all ranks tear down together.
        note(self, "destroy")

    def describe(self, *args, **kwargs):
        return [self.rank, self.local_rank, self.device, self.buffer, args, kwargs]

    def differing(self, path):
        live, stored = self.model_runner.model.named_parameters(), load_file(path)
        return [name for name, one in live if not one.equal(stored[name].to(one.dtype))]

    def shapes(self, names, delays=(0, 0)):
        """Each rank has its own list of names."""
        time.sleep(delays[self.rank])
        return [self.model_runner.model.get_parameter(name).shape for name in names[self.rank]]

    def _private(self):
        return "secret"


class Lags(A):
    def init_worker_extension(self):
        super().init_worker_extension()
        time.sleep(self.rank)  # As if the machine had run something else just then.


class B(Plain):
    def only_in_b(self):
        return hasattr(self, "describe")


class Placed:
    def init_worker_extension(self):
        self.allocated_on = self.device

    def place(self):
        return self.allocated_on


class Sampler:
    def init_worker_extension(self):
        self.stopped = threading.Event()
        threading.Thread(target=self.stopped.wait, daemon=True).start()

    def destroy_worker_extension(self):
        self.stopped.set()


class Faulty(Plain):
    @functools.cached_property
    def model(self):
        return self.model_runner.model

    def reinit_worker_extension(self):
        pass

    def end_a_forked_child(self):
        ready = multiprocessing.get_context("fork").Event()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: (ready.set(), time.sleep(60))
        )
        child.start()
        ready.wait(60)
        child.terminate()
        child.join()

    async def be_cancelled(self):
        raise asyncio.CancelledError

    def nest(self):
        return functools.reduce(lambda inner, _: [inner], range(100), [])

    def fail_on_last_rank(self):
        if self.rank == self.world_size - 1:
            raise KeyError("no such buffer")
        distributed.barrier()

    def load(self, path, names, delay=0, ranks=None, fail=False):
        time.sleep(delay)
        if ranks is None or self.rank in ranks:
            tensors = load_file(path)
            for name in names or tensors:
                self.model.load_weights([(name, tensors[name])])
        note(self, "staged")
        assert not fail


class DestroyRaises(Plain):
    def destroy_worker_extension(self):
        super().destroy_worker_extension()
        raise OSError("the handle is stale")


class DestroyHangs(Plain):
    def destroy_worker_extension(self):
        super().destroy_worker_extension()
        time.sleep(600)


class InitRaises(Plain):
    def init_worker_extension(self):
        if self.rank == self.world_size - 1:
            distributed.barrier()
            raise OSError("no such device")
        super().init_worker_extension()
        distributed.barrier()


class InitSticks(Plain):
    def init_worker_extension(self):
        note(self, "stuck")
        distributed.HashStore().get("never set")  # No signal interrupts this wait.


class WrongSignature:
    def init_worker_extension(self, worker):
        pass


class Asynchronous:
    async def destroy_worker_extension(self):
        pass


class Misspelt:
    def init_worker_extention(self):
        pass


class AlsoDescribes:
    def describe(self):
        pass


class HasRank:
    rank = 3
