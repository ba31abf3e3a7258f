"""Connects the core to its plugins and to the API process."""

import logging
import socket
import threading
from collections.abc import Callable
from typing import NoReturn

import msgspec
import zmq

from hookspecs import ConfigError, RequestError
from host.engine import messages
from host.engine.core import Core
from host.plugins import PluginContext, Services
from host.validation import describe

logger = logging.getLogger(__name__)

# A signal that lands just before a wait begins is handled only when the wait ends.
IDLE_POLL_MS = 500

Exposed = dict[str, Callable[..., object]]


class EngineContext(PluginContext):
    """Implements `hookspecs.EngineContext`."""

    def __init__(self, name: str, services: Services, core: Core, exposed: Exposed) -> None:
        super().__init__(name, services)
        self.clock = core.clock
        self._exposed = exposed

    def expose(self, name: str, function: Callable[..., object]) -> None:
        self._exposed[f"{self._name}.{name}"] = function


class Service:
    def __init__(self, core: Core, services: Services) -> None:
        self._core = core
        self._exposed: Exposed = {"reset_prefix_cache": core.cache.forget_prefixes}
        self._start_plugins(services)

        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(messages.ToEngine).decode
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.set_hwm(0)
        self._socket.bind(f"ipc://{services.runtime_dir / messages.ENGINE_SOCKET}")
        _serve_metrics(services)

    def run(self, ready: messages.Ready) -> NoReturn:
        self._send(ready)
        while True:
            while self._socket.poll(0 if self._core.has_work else IDLE_POLL_MS):
                self._handle(self._decode(self._socket.recv()))
            if self._core.has_work and (outputs := self._core.step()):
                self._send(messages.Outputs(outputs))

    def _start_plugins(self, services: Services) -> None:
        call = services.plugins.call
        contexts = {}
        for name in services.plugins.names:
            contexts[name] = EngineContext(name, services, self._core, self._exposed)
            call(name, "host_engine_init", engine=contexts[name])
        answers = {n: call(n, "host_scheduling_policy", engine=c) for n, c in contexts.items()}
        policies = {name: policy for name, policy in answers.items() if policy is not None}
        if len(policies) > 1:
            raise ConfigError(f"plugins {' and '.join(policies)} each give a scheduling policy")
        for name, policy in policies.items():
            if not all(callable(getattr(policy, method, None)) for method in ("plan", "observe")):
                raise ConfigError(f"plugin {name}: its scheduling policy needs plan and observe")
            self._core.planner.use(policy, f"plugin {name}")

    def _send(self, message: messages.FromEngine) -> None:
        self._socket.send(self._encode(message))

    def _handle(self, message: messages.ToEngine) -> None:
        match message:
            case messages.Add(ticket, request):
                self._core.add(ticket, request)
            case messages.Abort(ticket):
                self._core.abort(ticket)
            case messages.Call(ticket, name, arguments):
                try:
                    self._send(messages.Reply(ticket, self._exposed[name](**arguments)))
                except RequestError as error:
                    self._send(messages.Refusal(ticket, str(error), error.field, error.status))
                except Exception as error:
                    logger.exception("The call of %s failed", name)
                    self._send(messages.Refusal(ticket, f"{name}: {describe(error)}", None, 500))


def _serve_metrics(services: Services) -> None:
    """Answer on a thread, so that a scrape does not wait for a long step."""
    listener = socket.create_server(
        str(services.runtime_dir / messages.METRICS_SOCKET), family=socket.AF_UNIX
    )

    def answer() -> None:
        while True:
            with listener.accept()[0] as connection:
                try:
                    connection.sendall(services.metrics.render())
                except Exception:
                    logger.exception("The engine's metrics were not sent")

    threading.Thread(target=answer, daemon=True).start()
