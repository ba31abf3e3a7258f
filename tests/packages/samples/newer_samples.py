"""Plugins that use plugin API 1.1, soundly or with a fault that a test chooses."""

import asyncio
import itertools
import math
import sys
from contextlib import aclosing
from contextvars import ContextVar
from typing import Annotated, ClassVar

import msgspec

from hookspecs import ConfigError, Options, Plugin, RequestError, SamplingParams, hookimpl, option
from hookspecs.command import Parser
from hookspecs.testing import make_request


class Copycat(Plugin):
    """Reads any config as a Llama's. `fault` in the config spoils the network."""

    requires_api = (1, 1)

    class Options(Options):
        copycat_label: str = "default"

    @hookimpl
    def host_model_family(self, raw_config):
        from hookspecs.llama import Decoder, LlamaConfig

        fault = raw_config.get("fault")

        class Spoilt(Decoder):
            def forward(self, token_ids, state, every_row=True):
                if fault == "raises":
                    raise KeyError("a bug")
                hidden = super().forward(token_ids, state, every_row)
                return hidden + hidden.mean() if fault == "mixes rows" else hidden

        class Config(LlamaConfig, frozen=True, kw_only=True):
            quant_methods: ClassVar = ("rival",)

            def build(self, builder):
                network = Spoilt(self, builder)
                network.state_groups = [] if fault == "stateless" else network.state_groups
                return network

        return "a string" if fault == "no config" else Config.parse(raw_config)


class Rival(Copycat):
    Options = Options


class Usurper(Plugin):
    requires_api = (1, 1)

    @hookimpl
    def host_generate_backend(self):
        return self


class Bender(Plugin):
    """Does to the logits what a request's `bend` field says."""

    requires_api = (1, 1)
    calls = itertools.count()

    @hookimpl
    def host_logits_processor(self):
        return self

    def wants(self, request):
        if request.extensions.get("bend") == "exit on arrival":
            sys.exit(3)
        return "bend" in request.extensions

    def apply(self, request, tokens, row):
        match request.extensions["bend"]:
            case "count":
                row[len(tokens) % len(row)] += 1000
            case int(token):
                row[token] = 1000
            case "remember":
                row[next(self.calls) % len(row)] += 1000
            case "refuse":
                raise RequestError("not this one", "bend", 403)
            case "raise":
                row[:] = math.nan
                raise KeyError("a bug")
            case "copy":
                return row + 1
            case "nan" | "inf" as word:
                row[5] = float(word)
            case "ban all":
                row[:] = -math.inf
        return None


class Probe(Plugin):
    """Pools by giving back its rows, unless a request's `fault` field says otherwise."""

    requires_api = (1, 1)
    max_length = None
    calls = itertools.count()

    class Options(Options):
        probe_rows: Annotated[str, option("The rows to read.")] = "all"

    @hookimpl
    def host_pooler(self):
        self.rows = self.options.probe_rows
        return self

    def pool(self, request, hidden):
        match request.extensions.get("fault"):
            case "refuse":
                raise RequestError("not this one", "fault", 403)
            case "raise":
                raise KeyError("a bug")
            case "matrix":
                return hidden
            case "list":
                return [1.0]
            case "remember":
                return hidden[-1] + next(self.calls)
            case "ignore":
                return hidden[-1] * 0
        return hidden.flatten()

    @hookimpl
    def host_routes(self, api):
        from fastapi import APIRouter

        router = APIRouter()

        @router.post("/probe")
        async def probe(prompt: list[int], fault: str):
            asked = make_request(prompt, pooling="probe", extensions={"fault": fault})
            return [output.pooled async for output in api.generate(asked)]

        return router


class Doubler(Bender):
    """Moves the best token to twice its id."""

    def apply(self, request, tokens, row):
        row[2 * int(row.argmax())] = 2000


caller = ContextVar("caller", default="nobody")


class Guardrail(Plugin):
    """Refuses prompts with the word "secret", and counts tokens for each `x-caller` header."""

    requires_api = (1, 1)

    @hookimpl
    def host_worker_init(self, worker):
        worker.expose("ping", lambda: "pong")

    @hookimpl
    def host_engine_init(self, engine):
        tokens = engine.metrics.counter("sample_prefill_tokens", "Seen in step reports.")
        engine.on_step(lambda _: 1 / 0)
        engine.on_step(lambda report: tokens.inc(sum(report.prefill_tokens.values())))

    @hookimpl
    def host_middleware(self, app):
        async def identify(scope, receive, send):
            name = dict(scope["headers"]).get(b"x-caller", b"nobody").decode()
            if name == "banned":
                raise RequestError("not you", status=403)
            if name == "buggy":
                raise KeyError("a bug")
            caller.set(name)
            await app({**scope, "callers": [*scope.get("callers", []), "guardrail"]}, receive, send)

        return identify

    @hookimpl
    def host_wrap_generate(self, api, generate):
        used = api.metrics.counter("sample_used", "Tokens.", ["caller"])
        refusals = api.metrics.counter("sample_refusals", "Refused bodies.")
        api.on_refusal(lambda _: refusals.inc())

        async def guarded(request):
            if "secret" in api.tokenizer.decode(request.prompt_token_ids):
                raise RequestError("that is secret", "prompt", 403)
            if request.extensions.get("ping"):  # In a task of its own.
                await asyncio.wait_for(asyncio.create_task(api.call_workers("ping")), 20)
            async for output in generate(request):
                used.labels(caller.get()).inc(len(output.token_ids))
                yield output

        return guarded


class Gateway(Plugin):
    """Routes that generate."""

    requires_api = (1, 1)

    @hookimpl
    def host_middleware(self, app):
        return lambda scope, *rest: app(
            {**scope, "callers": [*scope.get("callers", []), "gateway"]}, *rest
        )

    @hookimpl
    def host_routes(self, api):
        from fastapi import APIRouter, BackgroundTasks, Request

        router = APIRouter()

        async def lines(outputs):
            async with aclosing(outputs):
                async for output in outputs:
                    yield msgspec.json.encode(output) + b"\n"

        @router.post("/generate")
        async def generate(request: Request):
            body = await api.read_body(request)
            asked = make_request(api.tokenizer.encode(body.pop("prompt")), **body)
            return api.reply(lines(api.generate(asked)), stream=True)

        @router.post("/chat")
        async def chat(request: Request):
            body = await api.read_body(request)
            sampling = msgspec.convert(body.pop("sampling", None), SamplingParams | None)
            outputs = api.chat(body.pop("messages"), body.pop("tools", ()), sampling, fields=body)
            return api.reply(lines(outputs), stream=True, summary=lambda: "a chat")

        @router.get("/callers")
        def callers(request: Request):
            return request.scope["callers"]

        @router.get("/created")
        def created(stream: bool, tasks: BackgroundTasks):
            async def chunks():
                yield b"{}"

            response = api.reply(chunks(), stream=stream)
            response.status_code, response.headers["location"] = 201, "/a"
            tasks.add_task(print, "afterwards", stream, flush=True)
            return response

        @router.get("/text")
        def text(late: bool = False):
            async def chunks():
                for chunk in [b"bytes"] * late + ["text"]:
                    yield chunk

            return api.reply(chunks(), stream=True)

        return router


class FaultyHttp(Plugin):
    """A route and middleware, with the fault that POST /fault last chose."""

    requires_api = (1, 1)
    fault = ""

    @hookimpl
    def host_routes(self, api):
        from fastapi import APIRouter, Request

        router = APIRouter()

        @router.post("/fault")
        def choose(fault: str):
            self.fault = fault

        async def tokens(text):
            outputs = api.generate(make_request(api.tokenizer.encode(text), max_tokens=2))
            yield msgspec.json.encode([output.token_ids async for output in outputs])

        @router.post("/continue")
        async def go_on(request: Request):
            text = (await api.read_body(request)).get("text")
            if self.fault != "trusts its body" and not isinstance(text, str):
                raise RequestError("text must be a string", "text")
            if self.fault == "stays":
                return await anext(tokens(text))
            return api.reply(tokens(text), stream=False)

        return router

    @hookimpl
    def host_middleware(self, app):
        async def middleware(scope, receive, send):
            held = []

            async def hold(message):
                held.append(message)

            async def deaf():
                message = await receive()
                return await asyncio.Future() if message["type"] == "http.disconnect" else message

            hears = deaf if self.fault == "deaf" else receive
            await app(scope, hears, hold if self.fault == "buffers" else send)
            for message in held:
                await send(message)

        return middleware


class Greeter(Plugin):
    """Greet 100% of people."""

    requires_api = (1, 1)

    @hookimpl
    def host_command(self, name, argv):
        if name == "careless":
            return 0
        parser = Parser(f"host {name}")
        parser.add_argument("who")
        who = parser.parse(argv).who
        if who == "nobody":
            raise ConfigError("there is nobody to greet")
        print(f"Hello, {1 / 0 if who == 'bug' else who}")
        return None if who == "silence" else 7


class Oracle(Plugin):
    """Drafts the reply that a request's field `future` holds."""

    requires_api = (1, 1)

    @hookimpl
    def host_drafter(self):
        return self

    def propose(self, requests, limits):
        starts = (len(one.token_ids) - len(one.request.prompt_token_ids) for one in requests)
        pairs = zip(requests, starts, strict=True)
        return [one.request.extensions["future"][start:][:9] for one, start in pairs]
