"""Connects the core to its plugins and to the API process."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

import msgspec
import zmq

from hookspecs import Drafter, KVConnector, RequestError, SchedulingPolicy, StepReport
from host.engine.core import Core
from host.engine.structured.compiler import Compiler
from host.engine.structured.constraints import Grammars
from host.plugins.errors import require_methods, surviving
from host.plugins.manager import PluginContext, Plugins, Services
from host.runtime import messages
from host.runtime.controls import Controls
from host.runtime.executor import Executor
from host.runtime.frames import FrameReader
from host.runtime.heartbeat import BEAT_SECONDS, Heartbeat

logger = logging.getLogger(__name__)

IDLE_POLL_MS = round(1000 * BEAT_SECONDS)
BLOCKED_POLL_MS = 50  # How late a load's deadline may be noticed.
INTAKE_SECONDS = 0.01
"""How long messages may delay a step. A burst of large ones is spread over several."""


class EngineContext(PluginContext):
    """Implements `hookspecs.EngineContext`."""

    def __init__(self, name: str, services: Services, service: "Service") -> None:
        super().__init__(name, services)
        self.clock = service.core.clock
        self._service = service

    @property
    def kept_requests(self) -> int:
        return self._service.controls.pauser.kept_requests

    def on_step(self, listener: Callable[[StepReport], object]) -> None:
        self._service.core.step_listeners.append(surviving(self._name, "on_step", listener))

    def fingerprint(self) -> str:
        return self._service.executor.fingerprint

    def unsharded_fingerprint(self) -> str:
        return self._service.executor.unsharded_fingerprint

    def expose(self, name: str, function: Callable[..., object]) -> None:
        self._service.controls.exposed[f"{self._name}.{name}"] = function


class Service:
    def __init__(
        self, core: Core, executor: Executor, services: Services, heartbeat: Heartbeat
    ) -> None:
        self.core = core
        self.executor = executor
        self.controls = Controls(core, executor, self._send, heartbeat)
        self._heartbeat = heartbeat
        self._compiler = Compiler(core, self._answer)
        self._start_plugins(services)

        self._encode = msgspec.msgpack.Encoder().encode
        self._socket = zmq.Context().socket(zmq.PAIR)  # A second peer gets no share of outputs.
        self._socket.set_hwm(0)
        self._socket.bind(f"ipc://{services.runtime_dir / messages.ENGINE_SOCKET}")
        _serve_metrics(services)

    def run(self, ready: messages.Ready) -> NoReturn:
        self._vocab_size = ready.vocab_size
        self._heartbeat.beat()
        if self.executor.variants:
            self._send(messages.Variants([*self.executor.variants]))
        self._send(ready)
        core, pauser, reader = self.core, self.controls.pauser, FrameReader(self._compiler, ready)
        alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        core.wake = lambda: os.eventfd_write(alarm, 1)
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(alarm, zmq.POLLIN)
        while True:
            deadline = time.monotonic() + INTAKE_SECONDS
            while time.monotonic() < deadline and self._socket.poll(0):
                self._handle(reader.read(self._socket.recv()))
                self._heartbeat.beat()
            self._compiler.update()
            busy = core.step(frozen=pauser.mode == "keep")
            self._heartbeat.beat()
            self._flush()
            if self.executor.unnamed:
                self.executor.drop_unnamed(core.variants_in_use)
            busy |= pauser.update()
            if not busy and alarm in dict(
                poller.poll(BLOCKED_POLL_MS if core.num_active else IDLE_POLL_MS)
            ):
                os.eventfd_read(alarm)

    def _start_plugins(self, services: Services) -> None:
        plugins = services.plugins
        contexts = {name: EngineContext(name, services, self) for name in plugins.names}
        start_policy(self.core, plugins, contexts)
        if found := plugins.ask_one(
            "a drafter", lambda name: plugins.call(name, "host_drafter", engine=contexts[name])
        ):
            name, drafter = found
            require_methods(name, drafter, Drafter)
            self.core.drafts.use(drafter, f"plugin {name}", self.executor.vocab_size)
        for name, context in contexts.items():
            offer = {"layout": self.core.cache.layout, "handshakes": self.executor.handshakes(name)}
            connector = plugins.call(name, "host_kv_connector", engine=context, **offer)
            if connector is not None:
                require_methods(name, connector, KVConnector)
                self.core.transfers.connectors[name] = connector
                if plugins.classes[name].cls.requires_api < (1, 1):
                    self.core.transfers.older.add(name)

    def _send(self, message: messages.FromEngine) -> None:
        self._socket.send(self._encode(message))

    def _answer(self, ticket: int, error: RequestError | None) -> None:
        self._send(messages.Refusal.of(ticket, error) if error else messages.Reply(ticket, None))

    def _flush(self) -> None:
        outputs = {}
        for ticket, output in self.core.take_outputs().items():
            if isinstance(output, RequestError):
                self._send(messages.Refusal.of(ticket, output))
            else:
                outputs[ticket] = output
        if outputs:
            self._send(messages.Outputs(outputs))

    def _handle(self, message: messages.ToEngine | messages.Refusal | None) -> None:
        match message:
            case messages.Refusal():
                self._send(message)
            case messages.Add(ticket, request):
                self._compiler.add(ticket, request)
            case messages.UseVocabulary(ticket, vocabulary, unknown_ids):
                self._compiler.grammars = Grammars(vocabulary, self._vocab_size)
                self.executor.never_sample([id for id in unknown_ids if id < self._vocab_size])
                self._answer(ticket, None)
            case messages.Park(ticket):
                self.core.park(ticket)
            case messages.Unpark(ticket):
                self.core.unpark(ticket)
            case messages.Abort(ticket):
                self._compiler.abort(ticket)
                self.controls.pauser.withdraw(ticket)
            case messages.Call(ticket, name, arguments):
                self.controls.call(ticket, name, arguments)
            case messages.CallWorkers(ticket, order, drain):
                self.controls.call_workers(ticket, order, drain)
            case messages.Pause(ticket, mode):
                self.controls.pause(ticket, mode)
        self.controls.pauser.update()


def start_policy(core: Core, plugins: Plugins, contexts: Mapping[str, object]) -> bool:
    """Start the plugins' engine sides, and use their policy. Whether they have one."""
    for name, context in contexts.items():
        plugins.call(name, "host_engine_init", engine=context)
    if found := plugins.ask_one(
        "a scheduling policy",
        lambda name: plugins.call(name, "host_scheduling_policy", engine=contexts[name]),
    ):
        name, policy = found
        require_methods(name, policy, SchedulingPolicy)
        core.planner.use(policy, f"plugin {name}")
    return bool(found)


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
                except ConnectionError:
                    pass  # The scrape has timed out.
                except Exception:
                    logger.exception("The engine's metrics were not sent")

    threading.Thread(target=answer, daemon=True).start()
