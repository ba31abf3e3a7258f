"""The API process's side of a running engine, shared by the HTTP routes and `LLM`."""

import asyncio
import dataclasses
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeVar, get_args

from msgspec.structs import replace

from hookspecs import (
    Generate,
    GenerateOutput,
    GenerateRequest,
    MediaReader,
    PauseMode,
    RequestError,
)
from hookspecs.metrics import Registry
from host.common.thread_pools import SizedPools
from host.common.validation import check, require_sendable
from host.frontend.bad_words import BadWords
from host.frontend.defaults import Defaults, read_defaults
from host.frontend.fields import OTHER_SAMPLERS, Fields, refuse_fields
from host.frontend.images import has_images
from host.frontend.prompts import Prompts
from host.frontend.queue_limit import QueueLimit
from host.frontend.request_metrics import RequestMetrics
from host.frontend.submit_barrier import SubmitBarrier
from host.frontend.template import ChatRenderer, find_renderer
from host.frontend.template_file import use_template
from host.frontend.tokenizer import Tokenizer
from host.plugins.errors import blamed_generate, require_methods
from host.plugins.manager import Services
from host.plugins.strays import naming_plugins
from host.runtime.handle import EngineHandle
from host.runtime.launcher import Launcher
from host.runtime.messages import Pause, Ready
from host.runtime.validate import CANNOT_GENERATE, Validator

T = TypeVar("T")

LARGE_BODY = 2**18
IMAGE_THREADS = 4


class Frontend:
    def __init__(
        self,
        engine: EngineHandle,
        ready: Ready,
        tokenizer: Tokenizer,
        renderer: ChatRenderer,
        defaults: Defaults,
        services: Services,
        media_reader: tuple[str, MediaReader] | None = None,
    ) -> None:
        self.media_reader = media_reader if ready.takes_media else None
        self.engine = engine
        self.tokenizer = tokenizer
        self.renderer = renderer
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
        unknown_ids = tokenizer.unknown_ids(ready.vocab_size)
        self.validator = Validator.of(ready, tokenizer.eos_ids, unknown_ids)
        if not ready.generates:
            renderer.refusal = CANNOT_GENERATE, "model"
        wrappers = self.plugins.having("host_wrap_generate")
        self.prompts = Prompts(tokenizer, self.validator, bool(wrappers))
        # Under API 1.0, a wrapper could implement a sampler and still pass its field on.
        older = any(self.plugins.classes[name].cls.requires_api < (1, 1) for name in wrappers)
        processors = self.plugins.having("host_logits_processor")
        self._refused_fields = {} if older or processors else OTHER_SAMPLERS
        self._bad_words = BadWords(tokenizer)
        self.submit_barrier = SubmitBarrier()
        self.on_accepted: dict[str, Callable[[GenerateRequest], None]] = {}
        """By request id: told when the engine has taken the request, as the wrappers left it."""
        self.generate: Generate = self._submit
        self._pools = SizedPools(LARGE_BODY)
        self._image_pool = ThreadPoolExecutor(IMAGE_THREADS)  # No text waits for a slow image.
        self._logged_fields: set[str] = set()

    def wrap(self, plugin: str, wrapper: Generate) -> None:
        """Make a plugin's wrapper the outermost."""
        blamed = blamed_generate(plugin, "its wrapper", wrapper)

        def generate(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
            self.submit_barrier.hand_to(plugin, request.request_id)
            return blamed(request)

        self.generate = generate

    def variant_of(self, model: str | None) -> str | None:
        """The variant that a request's `model` names, or None for the model itself."""
        if not model or model == self.model_name:
            return None
        if model not in (variants := self.engine.variants):
            served = f"{self.model_name!r} is"
            served += f", with {', '.join(map(repr, variants)):.200}" if variants else ""
            raise RequestError(f"the model {model!r} is not served here; {served}", "model", 404)
        return model

    async def pause(self, mode: PauseMode) -> None:
        if mode not in get_args(PauseMode):
            raise RequestError(f"mode must be abort, wait or keep, not {mode!r}", "mode")
        await self.submit_barrier.between_calls()
        await self.engine.ask(lambda ticket: Pause(ticket, mode))

    async def prepare(
        self, size: int, read: Callable[[], dict[str, Any]], use: Callable[[Fields], T]
    ) -> T:
        """Read and use a request's fields on a thread, so that other clients' streams go on."""
        left = threading.Event()

        def job() -> T | Future[T]:
            fields = Fields(read(), self._logged_fields, left.is_set)
            if self.media_reader and has_images(fields.given):
                return self._image_pool.submit(use, fields)
            return use(fields)

        with self.queue_limit.take_bytes(size if size >= LARGE_BODY else 0):
            try:
                done = await asyncio.wrap_future(self._pools.submit(size, job))
                return await asyncio.wrap_future(done) if isinstance(done, Future) else done
            finally:
                left.set()

    async def _submit(self, request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
        """The one place where a request reaches the engine."""
        self.submit_barrier.hand_to(None, request.request_id)
        self.engine.require_alive()
        for name, value in request.extensions.items():
            require_sendable(name, value)
        refuse_fields(request.extensions, self._refused_fields)
        if (length := len(request.prompt_token_ids)) > self.validator.max_model_len:
            raise self.validator.too_long(length)  # Checking its types would take long.
        complete = self._with_mode(await self._bad_words.resolve(_checked(request)))
        complete = self.validator.validate(complete)
        accepted = partial(self.on_accepted.get(request.request_id, lambda _: None), request)
        async with aclosing(self.engine.generate(complete, accepted)) as outputs:
            async for output in outputs:
                yield output

    def _with_mode(self, request: GenerateRequest) -> GenerateRequest:
        """An engine gets None for raw logprobs, since an older one refuses fields that are set."""
        mode = request.sampling.logprobs_mode or self.config.logprobs_mode
        sampling = replace(request.sampling, logprobs_mode=None if mode == "raw_logprobs" else mode)
        return replace(request, sampling=sampling)


def _checked(request: GenerateRequest) -> GenerateRequest:
    """Media's data is left out of the check, which would spell it in base64 and back."""
    media = [replace(check(replace(one, data=b"")), data=bytes(one.data)) for one in request.media]
    checked = check(replace(request, media=()))
    return replace(checked, media=media) if media else checked


@asynccontextmanager
async def open_frontend(launcher: Launcher) -> AsyncIterator[Frontend]:
    config, tokenizer = launcher.config, Tokenizer(launcher.model_dir, launcher.tokenizer_dir)
    if config.chat_template:
        use_template(tokenizer, config.chat_template)
    renderer = find_renderer(tokenizer, launcher.plugins, config)
    offer = {"folder": launcher.model_dir, "tokenizer": tokenizer}
    if reader := launcher.plugins.ask_one(
        "a media reader", lambda name: launcher.plugins.call(name, "host_media_reader", **offer)
    ):
        require_methods(*reader, MediaReader)
    defaults = Defaults()
    if config.generation_config == "auto":
        defaults = read_defaults(launcher.model_dir, built_in=launcher.ranks is not None)
    with ExitStack() as teardown:
        teardown.enter_context(naming_plugins(launcher.plugins, asyncio.get_running_loop()))
        engine = launcher.connect()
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
        services = dataclasses.replace(services, config=ready.config)
        frontend = Frontend(engine, ready, tokenizer, renderer, defaults, services, reader)
        await engine.use_vocabulary(tokenizer.vocabulary(), frontend.validator.unknown_ids)
        yield frontend
