"""Calls the kernels for `arm.py`, in a Python that has only the standard library."""

import ctypes
import importlib
import mmap
import pickle
import string
import struct
import sys
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from types import SimpleNamespace

DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}
CPU = 1


@ctypes.CFUNCTYPE(c_int, py_object, c_void_p)
def view(tensor, out):
    ctypes.memmove(out, tensor.view, len(tensor.view))
    return 0


class Tensor:
    """Offers what tensor.c asks of a torch tensor, so that the kernels are built unchanged."""

    exchange = struct.pack("2I5P", 1, 0, 0, 0, 0, 0, ctypes.cast(view, c_void_p).value)
    name = b"dlpack_exchange_api"
    capsule = ctypes.PYFUNCTYPE(py_object, c_char_p, c_char_p, c_void_p)
    __dlpack_c_exchange_api__ = capsule(("PyCapsule_New", ctypes.pythonapi))(exchange, name, None)

    def __init__(self, base, sent):
        family = sent.kind.rstrip(string.digits)
        kind = DLPACK_CODES[family], int(sent.kind.removeprefix(family)), 1
        dims = len(sent.shape)
        self.arrays = (c_int64 * dims)(*sent.shape), (c_int64 * dims)(*sent.strides)
        arrays = map(ctypes.addressof, self.arrays)
        self.view = struct.pack("P3i2BH2PQ", base, CPU, 0, dims, *kind, *arrays, sent.offset)


def received(base, value):
    if isinstance(value, tuple):
        return tuple(received(base, one) for one in value)
    return Tensor(base, value) if type(value) is SimpleNamespace else value


def answer(base, module, function, sent):
    """The function's result, or without a function, the module's constants and functions."""
    if module is None:
        return base
    members = vars(importlib.import_module(module))
    if function is None:
        constants = {name: value for name, value in members.items() if name.isupper()}
        return constants, [name for name, value in members.items() if callable(value)]
    return members[function](*received(base, sent))


def main(folder, file):
    sys.path.insert(0, folder)
    shared = mmap.mmap(int(file), 0)
    base = ctypes.addressof(ctypes.c_char.from_buffer(shared))
    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        try:
            result = answer(base, *request)
        except Exception as error:
            result = error
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
