"""A stand-in for a CUDA device, which computes on the CPU and is as strict as a real one.

Tensors that were put on it say so, and may not meet the host's. A graph records the calls of its
capture and replays only those, and anything in a capture that needs the host is an error.
"""

import inspect
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

CUDA = torch.device("cuda", 0)
READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "unique", "nonzero"}


def place(tensor):
    """cuda, pinned, or host."""
    return getattr(tensor.untyped_storage(), "place", "host")


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_meta]


def put(result, where):
    for tensor in tensors(result):
        tensor.untyped_storage().place = where
    return result


class FakeGpu(TorchFunctionMode):
    def __init__(self, patch):
        super().__init__()
        self.free = self.total = 2**24
        self.waits = self.replays = self.downloads = 0
        self._warns = self._idle = False
        self._recording = None
        nothing = lambda *_, **__: None  # noqa: E731
        stand_ins = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_capability": lambda _: (9, 0),
            "get_device_properties": lambda _: SimpleNamespace(name="x", multi_processor_count=1),
            "mem_get_info": lambda _: (self.free, self.total),
            "memory_reserved": lambda _: self.total - self.free,
            "is_current_stream_capturing": lambda: self._recording is not None,
            "synchronize": lambda _: self._wait("synchronize"),
            "current_stream": lambda _: SimpleNamespace(synchronize=partial(self._wait, "stream")),
            "Event": lambda: SimpleNamespace(
                record=nothing, synchronize=partial(self._wait, "event")
            ),
            "set_sync_debug_mode": lambda mode: setattr(self, "_warns", mode == "warn"),
            "CUDAGraph": SimpleNamespace,
            "graph": self._capture,
            "stream": nullcontext,
            **dict.fromkeys(["set_device", "empty_cache", "graph_pool_handle", "Stream"], nothing),
        }
        for name, stand_in in stand_ins.items():
            signature = inspect.signature(getattr(torch.cuda, name))
            patch.setattr(torch.cuda, name, partial(_called_rightly, signature, stand_in))
        patch.setattr("host.ops._interpreting", lambda: False)
        run = InterpretedFunction.run
        patch.setattr(InterpretedFunction, "run", lambda *a, **k: self._launch(run, *a, **k))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        given = tensors(args, kwargs)
        there = [tensor for tensor in given if place(tensor) == "cuda"]
        if function == Tensor.device.__get__ and there:
            return CUDA
        if name in ("__get__", "__set__"):
            return function(*args, **kwargs)
        if name == "pin_memory":
            assert not there
            return put(args[0].clone(), "pinned")
        if name in ("to", "cpu") and given:
            return self._move(name, *args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return put(function(*args, **kwargs), "pinned")
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            kwargs["device"] = "cpu"
        elif not there:
            return function(*args, **kwargs)
        elif name == "copy_" and len(there) == 1:
            self._cross(*args[:2], kwargs.get("non_blocking"))
            return function(*args, **kwargs)
        self._check(name, args, there, [t for t in given if place(t) != "cuda" and t.ndim])
        if kwargs.pop("out_dtype", None):
            assert args[0].dtype == args[1].dtype != torch.float32
            function = lambda left, right: left.float() @ right.float()  # noqa: E731
        return put(self._run(function, *args, **kwargs), "cuda")

    @contextmanager
    def idle(self):
        """Each kernel only zeroes its first argument, which is much quicker than running it."""
        self._idle = True
        yield
        self._idle = False

    def _check(self, name, args, there, on_host):
        assert name != "numpy", "numpy cannot read a GPU's tensor"
        if name in ("__getitem__", "__setitem__"):
            assert place(args[0]) == "cuda", "the host's tensor has an index on the GPU"
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            for part in index:
                uploaded = isinstance(part, Tensor) and place(part) != "cuda"
                if uploaded or isinstance(part, list) or getattr(part, "dtype", 0) == torch.bool:
                    self._wait("an index")
            on_host = [tensor for tensor in tensors(args[2:]) if place(tensor) != "cuda"]
        assert not on_host, f"{name} was given tensors of both the host and the GPU"
        if name in READS or name in ("tensor", "new_tensor") or (name, len(args)) == ("where", 1):
            self._wait(name)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name == "to" and args and isinstance(args[0], Tensor):
            args = CUDA if place(args[0]) == "cuda" else args[0].device, args[0].dtype
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(
            *(["cpu"] if name == "cpu" else args), **kwargs
        )
        if device and device.type == "meta":
            return tensor.to(device)
        was_there = place(tensor) == "cuda"
        there = device.type == "cuda" if device else was_there
        convert = partial(Tensor.to, dtype=dtype or tensor.dtype, copy=copy or there != was_there)
        result = self._run(convert, tensor) if there and was_there else convert(tensor)
        if there:
            put(result, "cuda")
        if there != was_there:
            self._cross(result, tensor, non_blocking)
        return result

    def _cross(self, target, source, non_blocking):
        assert self._recording is None, "a capture copies between the host and the GPU"
        self.downloads += place(source) == "cuda"
        if not (non_blocking and "pinned" in (place(target), place(source))):
            self._wait("a copy")

    def _wait(self, cause):
        assert self._recording is None, f"a capture waits for the GPU, in {cause}"
        self.waits += 1
        if self._warns:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def _run(self, function, *args, **kwargs):
        result = function(*args, **kwargs)
        if self._recording is not None:
            self._recording.append((partial(function, *args, **kwargs), result))
        return result

    def _launch(self, run, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            assert all(place(t) == "cuda" for t in tensors(args)), "a kernel got a host tensor"
            if self._idle:
                return self._run(lambda: args[1].zero_() is None)
            return self._run(run, *args, **kwargs)

    @contextmanager
    def _capture(self, graph, *_, **__):
        self._recording = calls = []
        try:
            yield
        finally:
            self._recording = None
        graph.replay = partial(self._replay, calls)

    def _replay(self, calls):
        self.replays += 1
        with torch._C.DisableTorchFunction():
            for call, recorded in calls:
                for old, new in zip(tensors(recorded), tensors(call()), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _called_rightly(signature, stand_in, *args, **kwargs):
    signature.bind(*args, **kwargs)
    return stand_in(*args, **kwargs)
