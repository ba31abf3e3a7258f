"""Tools for a plugin's tests. pytest finds the fixtures of `fixtures.py` by itself."""

from hookspecs.testing.clock import FakeClock
from hookspecs.testing.server import Server, wait_until

__all__ = ["FakeClock", "Server", "wait_until"]
