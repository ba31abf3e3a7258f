"""Plugins that load, and have the fault that they are told to have, for the suites to catch."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path

from fastapi import APIRouter
from msgspec.structs import force_setattr, replace

from hookspecs import EngineError, Export, Load, Options, Plugin, StepPlan, hookimpl


class Faulty(Plugin):
    """One server shows every fault in turn, through `POST /fault`."""

    requires_api = (1, 0)

    class Options(Options):
        fault: str = ""

    def __init__(self, options):
        self.fault = options.fault
        self.unfinished = []

    @hookimpl
    def host_engine_init(self, engine):
        engine.expose("fault", self.set_fault)

    @hookimpl
    def host_routes(self, api):
        router = APIRouter()

        @router.post("/fault")
        async def set_fault(fault: str):
            await api.call_engine("fault", fault=fault)

        return router

    def set_fault(self, fault):
        self.fault = fault
        while self.unfinished:
            self.unfinished.pop().set_result(None)

    def never(self):
        self.unfinished.append(future := Future())
        return future


class Policy(Faulty):
    @hookimpl
    def host_scheduling_policy(self):
        return self

    def plan(self, view):
        match self.fault:
            case "shortest first" | "longest first":
                longest = self.fault == "longest first"
                order = sorted(view.prefills, key=lambda r: r.remaining_tokens, reverse=longest)
                return StepPlan(prefill_order=order)
            case "prompts first":
                return StepPlan(run_decodes=not (view.prefills and view.free_sequence_slots))
            case "streams first":
                return StepPlan(prefill_token_limit=0 if view.decoding else None)
            case "idles":
                return StepPlan(run_decodes=False)
            case "remembers the aborted":
                known = [r for r in getattr(self, "order", []) if not r.finished]
                self.order = [r for r in known if r not in view.decoding] or list(view.prefills)
                return StepPlan(prefill_order=self.order)
            case "prefills once":
                self.streams = {*getattr(self, "streams", ()), *view.decoding}
                new = [r for r in view.prefills if r not in self.streams]
                return StepPlan(prefill_order=new, max_prefills=len(new))
            case "halves":
                return StepPlan(chunk_token_limit=view.token_budget / 2)
            case "biases":
                for request in view.prefills:
                    force_setattr(request.request.sampling, "repetition_penalty", 0.01)
        return StepPlan()

    def observe(self, report):
        if self.fault == "observes badly":
            raise KeyError(report.step_id)


class Brake(Plugin):
    """Its policy does what a file in `--brake-folder` is called. It leaves notes there too."""

    requires_api = (1, 0)

    class Options(Options):
        brake_folder: Path = Path()

    def asked(self, name):
        return (self.options.brake_folder / name).exists()

    def note(self, name):
        (self.options.brake_folder / name).touch()

    @hookimpl
    def host_worker_init(self, worker):
        worker.expose("sleep", lambda seconds: time.sleep(seconds))
        worker.defer(lambda: self.clean_up(worker.rank))

    def clean_up(self, rank):
        while self.asked("linger"):
            time.sleep(0.01)
        self.note(f"clean {rank}")

    @hookimpl
    def host_routes(self, api):
        router = APIRouter()

        @router.post("/sleep")
        async def sleep(seconds: float):
            await api.call_workers("sleep", {"seconds": seconds})

        return router

    @hookimpl
    def host_scheduling_policy(self):
        return self

    def plan(self, view):
        if self.asked("slow"):
            time.sleep(0.1)
        while self.asked("hang"):  # As in a long kernel, no signal interrupts it.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            self.note("stuck")
            time.sleep(0.01)
        if self.asked("deadlock"):  # With the GIL.
            self.note("stuck")
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        return StepPlan()

    def observe(self, report):
        pass


class Connector(Faulty):
    """With one rank, its two halves are one instance, and share what is stored."""

    @hookimpl
    def host_kv_connector(self):
        self.stored, self.keys = {}, {}
        return self

    @hookimpl
    def host_kv_transport(self, layout, caches):
        [self.cache], self.size = caches.values(), layout.tokens_per_block
        return Transport(self)

    def key(self, view):
        salt = "" if self.fault == "ignores the salt" else view.request.cache_salt
        return repr((salt, view.request.prompt_token_ids)).encode()

    def match(self, view):
        known = self.key(view) in self.stored and self.fault != "loads nothing"
        return len(view.request.prompt_token_ids) - 1 if known else 0

    def load(self, view, lease):
        self.keys[view] = self.key(view)
        return Load(ticket=self.key(view), timeout_seconds=1)

    def forget(self, view, failure):
        if self.keys.pop(view, None) is None and self.fault == "expects a load":
            raise KeyError("no such load")

    def wants_export(self, view):
        return True

    def export(self, view, lease):
        # Only the requests that the suite aborts are so long.
        stuck = self.fault == "awaits a reader" and view.request.sampling.max_tokens > 100
        return Export(ticket=self.key(view), until=self.never() if stuck else None)

    def set_fault(self, fault):
        if fault == "sabotage":
            self.stored = dict.fromkeys(self.stored)
        else:
            self.stored.clear()
            super().set_fault(fault)


class Transport:
    def __init__(self, plugin):
        self.plugin = plugin

    def handshake(self):
        return b""

    def export(self, lease, ticket):
        [ids] = lease.block_ids.values()
        self.plugin.stored[ticket] = self.plugin.cache[list(ids)]
        return done()

    def load(self, lease, ticket):
        plugin, [ids] = self.plugin, lease.block_ids.values()
        if (blocks := plugin.stored[ticket]) is None:
            if plugin.fault == "hides a failure":
                plugin.cache[list(ids)] = 0
                return done()
            return plugin.never() if plugin.fault == "hangs on a failure" else done(OSError("gone"))
        first = 0 if plugin.fault == "ignores the start" else lease.start_token // plugin.size
        blocks = blocks[first : first + len(ids)]
        plugin.cache[list(ids)] = blocks.half().float() if plugin.fault == "rounds" else blocks
        return done()


def done(error=None):
    future = Future()
    future.set_exception(error) if error else future.set_result(None)
    return future


class Worker(Faulty):
    """`leaks` lets the test undo what the plugin does not."""

    leaks = []  # noqa: RUF012

    def thread(self):
        stopped = threading.Event()
        threading.Thread(target=stopped.wait, name="poller", daemon=True).start()
        self.leaks.append(stopped.set)
        return stopped

    @hookimpl
    def host_worker_prepare(self):
        if self.fault == "starts before init":
            self.stopped = self.thread()

    @hookimpl
    def host_worker_init(self, worker):
        (worker.runtime_dir / "allowed").touch()
        match self.fault:
            case "thread":
                self.thread()
            case "process":
                child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
                self.leaks.append(lambda: child.communicate(b"\n"))
            case "descriptor":
                descriptor = os.open(os.devnull, os.O_RDONLY)
                self.leaks.append(lambda: os.close(descriptor))
            case "temporary file":
                tempfile.mkdtemp(prefix="scratch")
            case "local file":
                Path("dump.bin").touch()
            case "hangs":
                worker.defer(self.thread().wait)

    @hookimpl
    def host_model_loaded(self):
        self.buffer = []

    @hookimpl
    def host_worker_destroy(self):
        if self.fault == "starts before init":
            self.stopped.set()
        if self.fault == "expects the model":
            self.buffer.clear()


class Wrapper(Faulty):
    @hookimpl
    def host_wrap_generate(self, generate):
        async def wrapper(request):
            try:
                async for output in generate(request):
                    if self.fault == "drops the finish":
                        output = replace(output, finish_reason=None)
                    if self.fault == "finishes early":
                        output = replace(output, finish_reason="stop")
                    yield output
            except EngineError:
                if self.fault != "swallows":
                    raise

        async def detached(request):
            async def collect():
                return [output async for output in generate(request)]

            self.task = asyncio.create_task(collect())
            for output in await asyncio.shield(self.task):
                yield output

        return detached if self.fault == "detaches" else wrapper


class Guesser(Faulty):
    seen = ()

    @hookimpl
    def host_drafter(self):
        return self

    def propose(self, requests, limits):
        match self.fault:
            case "silent":
                return [[] for _ in requests]
            case "forgets a batch":
                return [[]]
            case "shares salts":
                [tokens] = (view.token_ids for view in requests)
                self.seen = max(self.seen, tokens, key=len)
                return [self.seen[len(tokens) :]]
        return [view.token_ids[-1:] for view in requests]
