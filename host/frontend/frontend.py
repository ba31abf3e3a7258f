"""The API process's side of a running engine, shared by the HTTP routes and `LLM`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

from hookspecs import (
    Generate,
    GenerateOutput,
    GenerateRequest,
    PauseMode,
    RequestError,
)
from hookspecs.metrics import Registry
from host.common.thread_pools import SizedPools
from host.common.validation import check, require_sendable
from host.frontend.defaults import Defaults, read_defaults
from host.frontend.fields import Fields
from host.frontend.queue_limit import QueueLimit
from host.frontend.request_metrics import RequestMetrics
from host.frontend.submit_barrier import SubmitBarrier
from host.frontend.template import ChatTemplate
from host.frontend.tokenizer import Tokenizer
from host.plugins.errors import blamed_generate
from host.plugins.manager import Services
from host.runtime.handle import EngineHandle
from host.runtime.launcher import Launcher
from host.runtime.messages import Pause, Ready
from host.runtime.validate import Validator

T = TypeVar("T")

LARGE_BODY = 2**18


class Frontend:
    def __init__(
        self,
        engine: EngineHandle,
        ready: Ready,
        tokenizer: Tokenizer,
        defaults: Defaults,
        services: Services,
    ) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer)
        self.defaults = defaults
        self.config = config = ready.config
        self.backend = ready.backend
        self.summary = ready.summary
        self.model_name = config.served_model_name or config.model
        self.services = services
        self.plugins = services.plugins
        self.metrics = services.metrics
        self.request_metrics = RequestMetrics(services.metrics)
        self.queue_limit = QueueLimit(config)
        assert config.max_model_len
        self.validator = Validator(ready.vocab_size, config.max_model_len, tokenizer.eos_ids)
        self.submit_barrier = SubmitBarrier()
        self.on_accepted: dict[str, Callable[[GenerateRequest], None]] = {}
        """By request id: told when the engine has taken the request, as the wrappers left it."""
        self.generate: Generate = self._submit
        self._pools = SizedPools(LARGE_BODY)
        self._logged_fields: set[str] = set()

    def wrap(self, plugin: str, wrapper: Generate) -> None:
        """Make a plugin's wrapper the outermost."""
        blamed = blamed_generate(plugin, "its wrapper", wrapper)

        def generate(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
            self.submit_barrier.hand_to(plugin, request.request_id)
            return blamed(request)

        self.generate = generate

    async def pause(self, mode: PauseMode) -> None:
        if mode not in get_args(PauseMode):
            raise RequestError(f"mode must be abort, wait or keep, not {mode!r}", "mode")
        await self.submit_barrier.between_calls()
        await self.engine.ask(lambda ticket: Pause(ticket, mode))

    async def prepare(
        self, size: int, read: Callable[[], dict[str, Any]], use: Callable[[Fields], T]
    ) -> T:
        """Read and use a request's fields on a thread, so that other clients' streams go on."""
        job = self._pools.submit(size, lambda: use(Fields(read(), self._logged_fields)))
        return await asyncio.wrap_future(job)

    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenizing needs 150 times a text's size in memory, so check a long one's start first."""
        limit = self.validator.max_model_len
        beginning = text[: max(8 * limit, 2**19)]
        if beginning != text and (least := len(self.tokenizer.encode(beginning))) > limit:
            raise self.validator.too_long(f"over {least}")
        return self.tokenizer.encode(text, add_special_tokens) if text else []

    async def _submit(self, request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
        """The one place where a request reaches the engine."""
        self.submit_barrier.hand_to(None, request.request_id)
        self.engine.require_alive()
        for name, value in request.extensions.items():
            require_sendable(name, value)
        if (length := len(request.prompt_token_ids)) > self.validator.max_model_len:
            raise self.validator.too_long(length)  # Checking its types would take long.
        complete = self.validator.validate(check(request))
        accepted = partial(self.on_accepted.get(request.request_id, lambda _: None), request)
        async with aclosing(self.engine.generate(complete, accepted)) as outputs:
            async for output in outputs:
                yield output


@asynccontextmanager
async def open_frontend(launcher: Launcher) -> AsyncIterator[Frontend]:
    config, tokenizer = launcher.config, Tokenizer(launcher.model_dir)
    defaults = (
        read_defaults(launcher.model_dir) if config.generation_config == "auto" else Defaults()
    )
    with ExitStack() as teardown:
        engine = launcher.connect(tokenizer.vocabulary)
        teardown.callback(engine.close)
        metrics = Registry(config.metrics_prefix)
        services = Services(
            config,
            launcher.plugins,
            metrics,
            launcher.runtime_dir,
            engine.fail,
            lambda _, cleanup: teardown.callback(cleanup),
        )
        ready = await engine.ready(services)
        yield Frontend(engine, ready, tokenizer, defaults, replace(services, config=ready.config))
