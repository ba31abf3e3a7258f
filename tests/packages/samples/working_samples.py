"""Small plugins that between them use every hook."""

import asyncio
import math
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter
from msgspec.structs import replace

from hookspecs import (
    ConfigError,
    Count,
    GenerateOutput,
    Options,
    Plugin,
    RequestError,
    StepPlan,
    hookimpl,
    option,
)


class ShortestFirst(Plugin):
    """Prefill the prompt that is nearest to its first token."""

    requires_api = (1, 0)

    class Options(Options):
        chunk: Annotated[Count, option("Most tokens of a prompt in a step.")] = 16

    @hookimpl
    def host_check_config(self, config):
        if self.options.chunk > config.max_num_batched_tokens:
            raise ConfigError("--chunk exceeds the token budget")

    @hookimpl
    def host_engine_init(self, engine):
        self.chunks = []
        self.steps = engine.metrics.counter("sample_steps", "Steps observed.")
        engine.expose("chunks", self.take_chunks)
        engine.expose("fail", engine.fail)

    @hookimpl
    def host_scheduling_policy(self):
        return self

    @hookimpl
    def host_routes(self, api):
        router = APIRouter()

        @router.get("/chunks")
        async def chunks(least: int = 0):
            return await api.call_engine("chunks", least=least)

        @router.get("/bug")
        def bug():
            return 1 / 0

        api.on_refusal(lambda body: body.get("break_listener") and sys.exit(4))

        @router.post("/fail")
        async def fail():
            await api.call_engine("fail", reason="told to fail")

        return router

    def take_chunks(self, least):
        if least < 0:
            raise RequestError("least is negative", "least")
        if least == 9:
            raise RequestError("the status is in the wrong place", 409)
        taken, self.chunks = self.chunks, []
        return taken

    def plan(self, view):
        if any(r.request.extensions.get("break_policy") for r in view.prefills):
            sys.exit("asked to")
        order = sorted(view.prefills, key=lambda r: r.remaining_tokens)
        return StepPlan(prefill_order=order, max_prefills=1, chunk_token_limit=self.options.chunk)

    def observe(self, report):
        self.steps.inc()
        self.chunks += report.prefill_tokens.items()


class LongestFirst(Plugin):
    requires_api = (1, 0)

    @hookimpl
    def host_scheduling_policy(self):
        return self

    def plan(self, view):
        return StepPlan(prefill_order=sorted(view.prefills, key=lambda r: -r.remaining_tokens))

    def observe(self, report):
        pass


class Outer(Plugin):
    """Does what a request's `mode` field says, and appends its token to the prompt."""

    requires_api = (1, 0)
    token = 10

    @hookimpl
    def host_wrap_generate(self, api, generate):
        ended = api.metrics.counter(f"sample_ended_{self.token}", "Streams that ran to their end.")

        async def wrapper(request):
            mode = request.extensions.get("mode")
            if mode == "refuse":
                raise RequestError("over quota", "mode", 429)
            if mode == "crash":
                raise KeyError("a bug")
            if mode == f"exit {self.token}":
                sys.exit(3)
            if mode == f"stop short {self.token}":
                return
            if mode == f"yield text {self.token}":
                yield "text"
            if mode == "canned":
                yield GenerateOutput(token_ids=[42, 43], finish_reason="stop")
                return
            if mode in ("append", "poison"):
                token = self.token if mode == "append" else 10**6
                request = replace(request, prompt_token_ids=[*request.prompt_token_ids, token])
            if mode == "stop":
                request = replace(request, sampling=replace(request.sampling, stop="II"))
            async for output in generate(request):
                yield output
            ended.inc()

        return wrapper


class Inner(Outer):
    token = 20


class RouteThief(Plugin):
    requires_api = (1, 0)

    @hookimpl
    def host_routes(self):
        router = APIRouter()
        router.get("/version")(lambda: "mine")
        return router


class Doomed(Plugin):
    requires_api = (1, 0)

    class Options(Options):
        doom: Literal["metric", "lifespan"] = "metric"

    @hookimpl
    def host_routes(self, api):
        @asynccontextmanager
        async def lifespan(app):
            yield 1 / 0

        if self.options.doom == "metric":
            api.metrics.counter("num_preemptions", "The engine has this one.")
        return APIRouter(lifespan=lifespan)


class Hollow(Plugin):
    """Its provider lacks a method, and its options have a bug."""

    requires_api = (1, 0)

    class Options(Options):
        key: str | None = None

        def __post_init__(self):
            if self.key:
                raise KeyError(self.key)

    @hookimpl
    def host_embedding_provider(self):
        return self

    def prefetch(self, row_ids):
        pass


class Journal(Plugin):
    requires_api = (1, 0)

    def note(self, event):
        path, fault = self.settings()
        with Path(path).open("a") as file:
            print(type(self).__name__, event, file=file)
        if fault == f"{event}_raises":
            raise OSError(f"{event} went wrong")

    @hookimpl
    def host_worker_init(self, worker):
        assert (worker.rank, worker.world_size, worker.device.type) == (0, 1, "cpu")
        assert worker.runtime_dir.is_dir()
        worker.defer(lambda: self.note("deferred"))
        self.note("init")

    @hookimpl
    def host_worker_destroy(self):
        self.note("destroy")


class FirstWorker(Journal):
    class Options(Options):
        first_journal: str = ""

    def settings(self):
        return self.options.first_journal, None


class SecondWorker(Journal):
    class Options(Options):
        second_journal: str = ""
        fault: str | None = None

    def settings(self):
        return self.options.second_journal, self.options.fault


class AllTypes(Plugin):
    """Has an option of each type.

    And no hooks.
    """

    requires_api = (1, 0)

    class Options(Options):
        share: Annotated[float | Literal["auto"], option("50% or so.", changes_results=True)] = 0.5
        label: str = "none"
        loud: bool = True
        peers: tuple[str, ...] = ()
        folder: Path | None = None
        limit: float = math.inf
        sizes: tuple[int, ...] = ()
        extra: dict[str, int] = {}  # noqa: RUF012

        def __post_init__(self):
            if self.share == "auto" and not self.loud:
                raise ValueError("--share auto needs --loud")


class Scripted(Plugin):
    """Answers with the tokens in a request's `say` field, one at a time."""

    requires_api = (1, 0)

    @hookimpl
    def host_wrap_generate(self, generate):
        async def recite(tokens):
            for token in tokens:
                if token < 0:
                    raise RequestError("the script broke off", status=503)
                yield GenerateOutput(token_ids=[token])
                await asyncio.sleep(0)
            yield GenerateOutput(token_ids=[], finish_reason="stop")

        return lambda r: recite(r.extensions["say"]) if "say" in r.extensions else generate(r)
