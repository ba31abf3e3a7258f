"""Two machines on one: network namespaces that a veth pair joins."""

import ctypes
import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


def enter(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@dataclass
class Machine:
    name: str
    address: str

    @property
    def prefix(self):
        """Runs a command inside, with the machine's own /sys, where UCX looks for interfaces."""
        return "ip", "netns", "exec", self.name

    @contextmanager
    def inside(self):
        """The processes and sockets that this thread makes meanwhile belong to the machine."""
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path("/run/netns", self.name).open() as there,
        ):
            enter(there)
            try:
                yield
            finally:
                enter(home)


@contextmanager
def two_machines():
    machines = [Machine(f"hookhost-{uuid.uuid4().hex[:8]}", f"10.77.0.{n}") for n in (1, 2)]
    with ExitStack() as stack:
        try:
            for machine in machines:
                ip(f"netns add {machine.name}")
                stack.callback(ip, f"netns delete {machine.name}")
            first, second = (machine.name for machine in machines)
            ip(f"link add wire netns {first} type veth peer name wire netns {second}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        for machine in machines:
            ip(f"-n {machine.name} address add {machine.address}/24 dev wire")
            ip(f"-n {machine.name} link set wire up")
            ip(f"-n {machine.name} link set lo up")
        yield machines
