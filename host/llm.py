"""Offline inference."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from hookspecs import (
    Config,
    ConfigError,
    EngineError,
    FinishReason,
    GenerateRequest,
    PauseMode,
    RequestError,
    SamplingParams,
)
from hookspecs.config import DEFAULT_MODEL, EngineConfig
from hookspecs.validation import convert
from host.common.validation import to_plain
from host.frontend.bodies import new_id
from host.frontend.context import ApiContext, start_plugins
from host.frontend.conversation import Chat
from host.frontend.frontend import Frontend, open_frontend
from host.frontend.generation import Delta, Generation
from host.frontend.logprobs import Logprob, LogprobWriter
from host.frontend.reply_parser import Markup
from host.plugins.discovery import host_options, load_plugins
from host.plugins.settings import build_settings
from host.runtime.launcher import Launcher

T = TypeVar("T")
Prompt = str | Sequence[int]
Prompts: Any = str | list[str | int | list[int]]
Conversation = Sequence[Mapping[str, Any]]
Sampling = SamplingParams | Sequence[SamplingParams] | None

REQUEST_FIELDS = ("priority", "cache_salt", "session_id", "session_final", "extensions")
SHARED_OPTIONS = {*EngineConfig.__struct_fields__, "auto_plugins"} - {"node_rank"}
SERVER_ONLY = set(Config.__struct_fields__) - SHARED_OPTIONS


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    reasoning: str = ""
    """In a chat, what the model thought before `text`."""


@dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    outputs: list[CompletionOutput]


class LLM:
    """A model in an engine process of its own. Options are the flags of `host serve`, with `_`.

    It stops when it is closed or collected, or when the script ends. Threads may share it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        plugins: Sequence[str] = (),
        **options: object,
    ) -> None:
        classes = load_plugins(plugins.split(",") if isinstance(plugins, str) else plugins)
        for name in options.keys() & SERVER_ONLY & host_options(classes).keys():
            raise ConfigError(f"{name} is an option of the server, and LLM has none")
        settings = build_settings({"model": os.fspath(model), **options}, classes)

        teardown, connection = ExitStack(), AsyncExitStack()
        self._finalizer = weakref.finalize(self, teardown.close)
        try:
            launcher = Launcher(settings)
            teardown.callback(launcher.close)
            self._loop = loop = _start_loop(teardown)
            teardown.callback(lambda: _wait(loop, connection.aclose()))
            self._frontend = _wait(loop, connection.enter_async_context(open_frontend(launcher)))
            contexts = _wait(loop, _start_plugins(self._frontend))
            self._methods = _plugin_methods(self._frontend, contexts)
        except BaseException:
            self.close()
            raise

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Sampling = None, **changes: Any
    ) -> list[RequestOutput]:
        """Continue texts or lists of token ids, all at once, with a result for each.

        `sampling_params` is one for all, or one for each. Keywords replace its fields, or set the
        requests' `priority`, `cache_salt`, `session_id`, `session_final` or `extensions`.
        """
        many = convert(to_plain(prompts), Prompts)
        if isinstance(many, str) or (many and isinstance(many[0], int)):
            many = [many]
        encode = self._frontend.encode_prompt
        tokens = [encode(prompt) if isinstance(prompt, str) else prompt for prompt in many]
        each = self._sampling(len(tokens), sampling_params, changes)
        if sampling_params is None and "max_tokens" not in changes:
            each = self._limited(each, tokens, SamplingParams().max_tokens)
        return self._run(tokens, each, changes)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **changes: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. Without `sampling_params`, as a server would."""
        many = [messages] if not messages or isinstance(messages[0], Mapping) else messages
        variables = chat_template_kwargs or {}
        chats = [
            convert({"messages": one, "chat_template_kwargs": variables}, Chat) for one in many
        ]
        each = self._sampling(len(chats), sampling_params, changes)
        prompts = [
            chat.prompt(self._frontend, params.structured_outputs)
            for chat, params in zip(chats, each, strict=True)
        ]
        each = [
            replace(params, structured_outputs=prompt.constraint)
            for params, prompt in zip(each, prompts, strict=True)
        ]
        tokens = [prompt.token_ids for prompt in prompts]
        if sampling_params is None and "max_tokens" not in changes:
            each = self._limited(each, tokens, None)
        return self._run(tokens, each, changes, [prompt.markup for prompt in prompts])

    def end_session(self, session_id: str) -> bool:
        """Stop protecting a session's KV from eviction. Returns whether the session existed."""
        return bool(self._await(self._frontend.engine.call, "end_session", session_id=session_id))

    def pause(self, mode: PauseMode = "abort") -> None:
        """Make new requests wait for `resume`, and end, await or freeze the running ones."""
        self._await(self._frontend.pause, mode)

    def resume(self) -> None:
        self._await(self._frontend.engine.call, "resume")

    def reset_prefix_cache(self) -> None:
        self._await(self._frontend.engine.call, "reset_prefix_cache")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """The methods that plugins add."""
        if method := vars(self).get("_methods", {}).get(name):
            return wraps(method)(partial(self._await, method))
        raise AttributeError(f"neither LLM nor its plugins have {name!r}")

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _await(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if not self._finalizer.alive:
            raise EngineError("this LLM is closed")
        return _wait(self._loop, function(*args, **kwargs))

    def _sampling(
        self, count: int, given: Sampling, changes: dict[str, Any]
    ) -> list[SamplingParams]:
        """One for each prompt. Without any, the model's defaults apply."""
        if given is None:
            given = SamplingParams(**self._frontend.defaults.sampling)
        each = given if isinstance(given, Sequence) else [given] * count
        if len(each) != count:
            raise RequestError(f"{len(each)} sampling_params for {count} prompts")
        own = to_plain({name: one for name, one in changes.items() if name not in REQUEST_FIELDS})
        return [convert(to_plain(params) | own, SamplingParams) for params in each]

    def _limited(
        self, each: list[SamplingParams], prompts: list[list[int]], usual: int | None
    ) -> list[SamplingParams]:
        """With the `max_tokens` that a server gives to a request without one."""
        defaults, context = self._frontend.defaults, self._frontend.validator.max_model_len

        def limited(params: SamplingParams, prompt: list[int]) -> SamplingParams:
            own = None if params.structured_outputs else usual
            return replace(
                params, max_tokens=defaults.limit(own, context - len(prompt), params.min_tokens)
            )

        return list(map(limited, each, prompts))

    def _run(
        self,
        prompts: list[list[int]],
        each: list[SamplingParams],
        changes: dict[str, Any],
        markups: Sequence[Markup] = (),
    ) -> list[RequestOutput]:
        extras = {name: changes[name] for name in REQUEST_FIELDS if name in changes}
        requests = [
            GenerateRequest(
                request_id=new_id("llm-"), prompt_token_ids=prompt, sampling=params, **extras
            )
            for prompt, params in zip(prompts, each, strict=True)
        ]
        generation = Generation(self._frontend, requests, markups, limited=False)
        choices = iter(self._await(_collect, generation))
        return [self._result(r, [next(choices) for _ in range(r.sampling.n)]) for r in requests]

    def _result(self, request: GenerateRequest, choices: list[Delta]) -> RequestOutput:
        writer, prompt = LogprobWriter(self._frontend.tokenizer), list(request.prompt_token_ids)
        wanted, scores = request.sampling.logprobs is not None, choices[0].prompt_logprobs
        outputs = [
            CompletionOutput(
                index,
                choice.text,
                choice.token_ids,
                writer.by_id(choice.token_ids, choice.logprobs) if wanted else None,
                choice.finish_reason,
                choice.stop_reason,
                choice.joined("reasoning"),
            )
            for index, choice in enumerate(choices)
        ]
        prompt_logprobs = None if scores is None else writer.for_prompt(prompt, scores)
        return RequestOutput(prompt, prompt_logprobs, choices[0].cached_tokens, outputs)


async def _start_plugins(frontend: Frontend) -> dict[str, ApiContext]:
    """On the event loop, as in a server."""
    return start_plugins(frontend, ApiContext)


def _plugin_methods(
    frontend: Frontend, contexts: Mapping[str, ApiContext]
) -> dict[str, Callable[..., Awaitable[object]]]:
    methods: dict[str, Callable[..., Awaitable[object]]] = {}
    for plugin, api in contexts.items():
        offered = frontend.plugins.call(plugin, "host_llm_methods", api=api) or {}
        if not isinstance(offered, Mapping):
            raise ConfigError(f"plugin {plugin}: host_llm_methods must return a mapping")
        for name in offered.keys() & {*dir(LLM), *methods}:
            raise ConfigError(f"plugin {plugin}: LLM already has a method {name}")
        methods |= {name: _signed(plugin, method) for name, method in offered.items()}
    return methods


def _signed(
    plugin: str, method: Callable[..., Awaitable[object]]
) -> Callable[..., Awaitable[object]]:
    """A script catches errors by their type, so the plugin's name goes in a note."""

    @wraps(method)
    async def signed(*args: object, **kwargs: object) -> object:
        try:
            return await method(*args, **kwargs)
        except Exception as error:
            error.add_note(f"It was raised in a method of plugin {plugin}.")
            raise

    return signed


async def _collect(generation: Generation) -> list[Delta]:
    """It holds no `LLM`, whose finalizer would wait for ever if it ran on the loop's thread."""
    async with generation:
        return await generation.collect()


def _start_loop(teardown: ExitStack) -> asyncio.AbstractEventLoop:
    """A loop on its own thread, so that `LLM` works where one already runs, as in a notebook."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()

    def run() -> None:
        with runner:  # Closing it cancels the tasks that are left, and waits for them.
            loop.run_forever()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    teardown.callback(thread.join)
    teardown.callback(loop.call_soon_threadsafe, loop.stop)
    return loop


def _wait(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, this aborts the requests.
