"""The API process's side of a running engine, shared by the HTTP routes and `LLM`."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, aclosing, asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from hookspecs import ConfigError, Generate, GenerateOutput, GenerateRequest
from hookspecs.metrics import Registry
from host.frontend.defaults import Defaults, read_defaults
from host.frontend.queue_limit import QueueLimit
from host.frontend.request_metrics import RequestMetrics
from host.frontend.template import ChatTemplate
from host.frontend.tokenizer import Tokenizer
from host.frontend.validate import Validator
from host.plugins.errors import blamed_generate
from host.plugins.manager import PluginContext, Services
from host.runtime.handle import EngineHandle
from host.runtime.launcher import Launcher
from host.runtime.messages import CallWorkers, Ready
from host.worker.orders import Invoke

Listener = Callable[[Mapping[str, Any]], object]

on_admission: ContextVar[Callable[[GenerateRequest], None]] = ContextVar("on_admission")
"""Told once the task's request has passed every wrapper and check, and what it has become."""


class ApiContext(PluginContext):
    """Implements `hookspecs.ApiContext`."""

    def __init__(self, name: str, services: Services, engine: EngineHandle) -> None:
        super().__init__(name, services)
        self.refusal_listeners: list[Listener] = []
        self.on_refusal = self.refusal_listeners.append
        self._engine = engine

    async def call_engine(self, name: str, /, **kwargs: object) -> Any:
        return await self._engine.call(f"{self._name}.{name}", **kwargs)

    async def call_workers(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        timeout: float = 300,  # noqa: ASYNC109
        drain: bool = False,
    ) -> list[Any]:
        order = Invoke(f"{self._name}.{name}", dict(arguments or {}), float(timeout))
        await self._engine.submit_barrier.between_calls()
        results: list[Any] = await self._engine.ask(lambda t: CallWorkers(t, order, bool(drain)))
        return results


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
        self.plugins = services.plugins
        self.metrics = services.metrics
        self.request_metrics = RequestMetrics(services.metrics)
        self.queue_limit = QueueLimit(config)
        assert config.max_model_len
        self.validator = Validator(ready.vocab_size, config.max_model_len, tokenizer.eos_ids)
        self.contexts = {name: ApiContext(name, services, engine) for name in self.plugins.names}

        self.generate: Generate = self._submit
        for name, api in reversed(self.contexts.items()):
            wrapper = self.plugins.call(name, "host_wrap_generate", api=api, generate=self.generate)
            if callable(wrapper):
                self.generate = blamed_generate(name, "its wrapper", wrapper)
            elif wrapper is not None:
                raise ConfigError(f"plugin {name}: host_wrap_generate must return a function")

    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenizing takes 150 times a text's size, so a long one's beginning is tried first."""
        limit = self.validator.max_model_len
        beginning = text[: max(8 * limit, 2**19)]
        if beginning != text and (least := len(self.tokenizer.encode(beginning))) > limit:
            raise self.validator.too_long(f"over {least}")
        return self.tokenizer.encode(text, add_special_tokens) if text else []

    async def _submit(self, request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
        """The one place where a request reaches the engine."""
        self.engine.require_alive()
        complete = self.validator.admit(request)
        accepted = partial(on_admission.get(lambda _: None), request)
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
