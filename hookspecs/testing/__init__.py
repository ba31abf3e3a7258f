"""Tools for a plugin's tests. pytest finds the fixtures of `fixtures.py` by itself.

The conformance suites are in `hookspecs.testing.suites`, which alone needs pytest.
"""

from hookspecs.testing.chat import FakeTemplate, Reply, read_reply
from hookspecs.testing.clock import FakeClock
from hookspecs.testing.command import only_error, run_host
from hookspecs.testing.contexts import FakeApi, FakeContext, FakeEngine, FakeModel, FakeWorker
from hookspecs.testing.plugins import call_hook, load_plugin, plugin_flags
from hookspecs.testing.requests import make_request, random_prompt
from hookspecs.testing.scheduler import FakeRequest, FakeScheduler
from hookspecs.testing.server import Server, free_port, wait_until

__all__ = [
    "FakeApi",
    "FakeClock",
    "FakeContext",
    "FakeEngine",
    "FakeModel",
    "FakeRequest",
    "FakeScheduler",
    "FakeTemplate",
    "FakeWorker",
    "Reply",
    "Server",
    "call_hook",
    "free_port",
    "load_plugin",
    "make_request",
    "only_error",
    "plugin_flags",
    "random_prompt",
    "read_reply",
    "run_host",
    "wait_until",
]
