"""What a plugin is given in the API process."""

import inspect
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from hookspecs import (
    ChatOutput,
    ConfigError,
    GenerateOutput,
    GenerateRequest,
    RequestError,
    SamplingParams,
)
from host.common.validation import check, simplify, to_plain
from host.frontend.bodies import new_id
from host.frontend.chat import ChatBody, prepare_chat
from host.frontend.conversation import Chat
from host.frontend.fields import Fields
from host.frontend.frontend import Frontend
from host.frontend.generation import Generation
from host.plugins.manager import PluginContext
from host.runtime.messages import CallWorkers
from host.worker.orders import Invoke

T = TypeVar("T")
Listener = Callable[[Mapping[str, Any], RequestError], object]
ErrorShape = Callable[[RequestError], object]
Context = TypeVar("Context", bound="ApiContext")

ONE_PLAIN_REPLY: Mapping[str, Sequence[object]] = {
    # A `ChatOutput` has no place for what other values of these fields ask for.
    "n": [1],
    "logprobs": [False],
    "top_logprobs": [0],
    "prompt_logprobs": [],
    "return_token_ids": [False],
}


class ApiContext(PluginContext):
    """Implements `hookspecs.ApiContext`, apart from the methods that only a route can use."""

    def __init__(self, name: str, frontend: Frontend) -> None:
        super().__init__(name, frontend.services)
        self.refusal_listeners: list[Listener] = []
        self.error_shapes: dict[str, ErrorShape] = {}
        self.tokenizer = frontend.tokenizer
        self.model_dir = frontend.tokenizer.model_dir
        self.chat_template = frontend.renderer.template
        self._frontend = frontend

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateOutput]:
        if check(request.sampling).n != 1:
            raise RequestError("n must be 1; make a request for each choice", "n")
        request = replace(request, request_id=new_id(f"{request.request_id}-"))
        async with Generation(self._frontend, [request], streamed=True) as generation:
            async for delta in generation:
                yield GenerateOutput(
                    token_ids=delta.token_ids,
                    finish_reason=delta.finish_reason,
                    logprobs=delta.logprobs or None,
                    prompt_logprobs=delta.prompt_logprobs,
                    cached_tokens=delta.cached_tokens,
                    pooled=delta.pooled,
                    extensions=delta.extensions,
                )

    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        sampling: SamplingParams | None = None,
        *,
        fields: Mapping[str, Any] | None = None,
        id_prefix: str = "chat-",
        clamp: bool = False,
    ) -> AsyncGenerator[ChatOutput]:
        frontend = self._frontend
        given = asdict(sampling) if sampling else {}
        given |= {**(fields or {}), "messages": messages, "tools": tools}

        def prepare(fields: Fields) -> tuple[ChatBody, Generation]:
            fields.refuse(ONE_PLAIN_REPLY)
            body, request, markup = prepare_chat(frontend, id_prefix, fields, clamp)
            return body, Generation(frontend, [request], [markup], streamed=True)

        body, generation = await self._prepare(given, prepare)
        with body.naming_fields("messages"):
            async with generation:
                [choice] = generation.choices
                yield ChatOutput(request=choice.request, usage=generation.usage)
                async for delta in generation:
                    yield ChatOutput(
                        request=choice.request,
                        usage=generation.usage,
                        parts=delta.parts,
                        finish_reason=delta.finish_reason,
                        stop_reason=delta.stop_reason,
                        extensions=delta.extensions,
                    )

    async def tokenize_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        fields: Mapping[str, Any] | None = None,
    ) -> list[int]:
        given = {**(fields or {}), "messages": messages, "tools": tools}
        return await self._prepare(given, lambda one: one.take(Chat).tokenize(self._frontend))

    async def _prepare(self, given: dict[str, Any], use: Callable[[Fields], T]) -> T:
        size = len(msgspec.json.encode(given, enc_hook=simplify))
        return await self._frontend.prepare(size, lambda: to_plain(given), use)

    def shape_errors(self, path: str, shape: ErrorShape) -> None:
        self.error_shapes[path.rstrip("/")] = shape

    def on_refusal(self, listener: Callable[..., object]) -> None:
        try:
            inspect.signature(listener).bind({})
        except TypeError:  # It needs the error too.
            self.refusal_listeners.append(listener)
            return
        except ValueError:  # It is built in, and has no signature.
            pass
        self.refusal_listeners.append(lambda body, _: listener(body))

    async def call_engine(
        self, name: str, arguments: Mapping[str, object] | None = None, /, **kwargs: object
    ) -> Any:
        return await self._frontend.engine.call(f"{self._name}.{name}", **arguments or {}, **kwargs)

    async def call_workers(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        timeout: float = 300,  # noqa: ASYNC109
        drain: bool = False,
        **kwargs: object,
    ) -> list[Any]:
        order = Invoke(f"{self._name}.{name}", dict(arguments or {}, **kwargs), float(timeout))
        await self._frontend.submit_barrier.between_calls(self._name)
        results: list[Any] = await self._frontend.engine.ask(
            lambda ticket: CallWorkers(ticket, order, bool(drain))
        )
        return results


def start_plugins(frontend: Frontend, kind: type[Context]) -> dict[str, Context]:
    """Make each plugin's context, and put its wrapper in front of the engine."""
    contexts = {name: kind(name, frontend) for name in frontend.plugins.names}
    for name, api in reversed(contexts.items()):
        hook = "host_wrap_generate"
        wrapper = frontend.plugins.call(name, hook, api=api, generate=frontend.generate)
        if callable(wrapper):
            frontend.wrap(name, wrapper)
        elif wrapper is not None:
            raise ConfigError(f"plugin {name}: {hook} must return a function")
    return contexts
