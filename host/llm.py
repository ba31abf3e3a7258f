"""Offline inference."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from hookspecs import (
    Config,
    ConfigError,
    EngineError,
    FinishReason,
    GenerateRequest,
    Media,
    PauseMode,
    RequestError,
    SamplingParams,
)
from hookspecs.config import DEFAULT_MODEL, EngineConfig
from hookspecs.validation import convert, suggest
from host.common.logs import configure_logging
from host.common.loop_thread import start_loop, wait_on
from host.common.validation import to_plain
from host.frontend.bodies import Truncation, new_id
from host.frontend.choice import Delta
from host.frontend.conversation import Chat
from host.frontend.frontend import open_frontend
from host.frontend.generation import Generation
from host.frontend.logprobs import Logprob, LogprobWriter
from host.frontend.markup import Markup
from host.frontend.plugin_methods import start_methods
from host.frontend.prompts import naming_prompt
from host.plugins.claims import advise_pooler
from host.plugins.discovery import ADDED_OPTIONS, host_options, load_plugins
from host.plugins.settings import build_settings
from host.runtime.launcher import Launcher


class PromptDict(Struct, forbid_unknown_fields=True):
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        if self.prompt is None and self.prompt_token_ids is None:
            raise ValueError("a prompt's dict needs prompt or prompt_token_ids")


Prompt = str | Sequence[int] | Mapping[str, Any]
Prompts: Any = str | PromptDict | list[str | int | list[int] | PromptDict]
Conversation = Sequence[Mapping[str, Any]]
Sampling = SamplingParams | Sequence[SamplingParams] | None

REQUEST_FIELDS = ("model", "priority", "cache_salt", "session_id", "session_final", "extensions")
CHAT_FIELDS = {*Chat.__struct_fields__} - {"messages"}
SHARED_OPTIONS = {*EngineConfig.__struct_fields__, *ADDED_OPTIONS} - {
    "node_rank",
    "sse_keep_alive_interval",
}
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
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """In a chat, its calls, in the shape that a message takes them."""
    extensions: dict[str, Any] = field(default_factory=dict)
    """The fields that plugins add to a reply."""


@dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    prompt: str | None = None
    """The text that `generate` was given."""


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
        if "log_level" in options:
            configure_logging(settings.config.log_level)

        teardown, connection = ExitStack(), AsyncExitStack()
        self._finalizer = weakref.finalize(self, teardown.close)
        try:
            launcher = Launcher(settings)
            teardown.callback(launcher.close)
            self._loop = loop = start_loop(teardown)
            teardown.callback(lambda: wait_on(loop, connection.aclose()))
            self._frontend = wait_on(loop, connection.enter_async_context(open_frontend(launcher)))
            self._methods = wait_on(loop, start_methods(self._frontend, dir(LLM)))
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        **changes: Any,
    ) -> list[RequestOutput]:
        """Continue prompts, all at once, with a result for each.

        A prompt is a text, a list of token ids, `{"prompt": ...}` or `{"prompt_token_ids": ...}`.
        `sampling_params` is one for all, or one for each. Keywords replace its fields, or set the
        requests' `priority`, `cache_salt`, `session_id`, `session_final` or `extensions`, which
        holds the fields that plugins read. `model` names a variant, such as a LoRA adapter. With
        `use_tqdm`, a terminal shows a progress bar.
        """
        many = _prompts(prompts)
        each = self._sampling(len(many), sampling_params, changes)
        tokens = self._frontend.prompts.encode(many, keep=self._keep(truncate_prompt_tokens, each))
        if sampling_params is None and "max_tokens" not in changes:
            each = self._limited(each, tokens, SamplingParams().max_tokens)
        results = self._run(tokens, each, changes, use_tqdm)
        texts = [prompt if isinstance(prompt, str) else None for prompt in many]
        return [dataclasses.replace(r, prompt=t) for r, t in zip(results, texts, strict=True)]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        **changes: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. Without `sampling_params`, as a server would.

        Keywords are those of `generate`, and the chat route's `tools`, `tool_choice`,
        `parallel_tool_calls`, `reasoning_effort`, `add_generation_prompt`,
        `continue_final_message` and `add_special_tokens`.
        """
        many = [messages] if not messages or isinstance(messages[0], Mapping) else messages
        changes["chat_template_kwargs"] = chat_template_kwargs
        own = {name: changes.pop(name, None) for name in CHAT_FIELDS}
        own = {name: value for name, value in own.items() if value is not None}
        each = self._sampling(len(many), sampling_params, changes)
        keep, prompts = self._keep(truncate_prompt_tokens, each), []
        for index, (one, params) in enumerate(zip(many, each, strict=True)):
            with naming_prompt(index, len(many)):
                chat = convert({"messages": one, **own}, Chat)
                prompts.append(chat.prompt(self._frontend, params.structured_outputs, keep))
        each = [
            replace(params, structured_outputs=prompt.constraint)
            for params, prompt in zip(each, prompts, strict=True)
        ]
        tokens = [prompt.token_ids for prompt in prompts]
        if sampling_params is None and "max_tokens" not in changes:
            each = self._limited(each, tokens, None)
        markups, media = [one.markup for one in prompts], [one.media for one in prompts]
        return self._run(tokens, each, changes, use_tqdm, markups, media)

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
        advice = f"; {advise_pooler()}" if name in ("embed", "rerank", "score") else ""
        raise AttributeError(f"neither LLM nor its plugins have {name!r}{advice}")

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _await(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if not self._finalizer.alive:
            raise EngineError("this LLM is closed")
        return wait_on(self._loop, function(*args, **kwargs))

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
        for name in own.keys() - set(known := SamplingParams.__struct_fields__):
            hint = (
                suggest(name, known) or f"; give a plugin's field as extensions={{{name!r}: ...}}"
            )
            raise RequestError(f"unknown field `{name}`{hint}", name)
        return [convert(to_plain(params) | own, SamplingParams) for params in each]

    def _keep(self, truncate_prompt_tokens: int | None, each: list[SamplingParams]) -> int | None:
        longest = max((1 if one.max_tokens is None else one.max_tokens for one in each), default=1)
        asked: Any = Truncation | None
        return self._frontend.prompts.to_keep(convert(truncate_prompt_tokens, asked), longest)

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
        use_tqdm: bool,
        markups: Sequence[Markup] = (),
        media: Sequence[Sequence[Media]] = (),
    ) -> list[RequestOutput]:
        extras = {name: changes[name] for name in REQUEST_FIELDS if name in changes}
        model: Any = str | None
        extras["variant"] = self._frontend.variant_of(convert(extras.pop("model", None), model))
        requests = [
            GenerateRequest(
                request_id=new_id("llm-"),
                prompt_token_ids=prompt,
                sampling=params,
                media=own,
                **extras,
            )
            for prompt, params, own in zip(prompts, each, media or [()] * len(each), strict=True)
        ]
        generation = Generation(self._frontend, requests, markups, limited=False)
        console, columns = Console(stderr=True), Progress.get_default_columns()
        quiet = not (use_tqdm and (console.is_terminal or console.is_jupyter))
        progress = Progress(*columns, MofNCompleteColumn(), console=console)
        task = progress.add_task("Generating", total=len(generation.choices))
        with nullcontext() if quiet else progress:
            choices = iter(self._await(_collect, generation, partial(progress.advance, task)))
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
                _tool_calls(choice),
                choice.extensions,
            )
            for index, choice in enumerate(choices)
        ]
        prompt_logprobs = None if scores is None else writer.for_prompt(prompt, scores)
        return RequestOutput(prompt, prompt_logprobs, choices[0].cached_tokens, outputs)


def _prompts(given: object) -> list[str | list[int]]:
    many = convert(to_plain(given), Prompts)
    if not isinstance(many, list) or (many and all(isinstance(one, int) for one in many)):
        many = [many]
    prompts = []
    for one in many:
        if isinstance(one, int):
            raise RequestError("prompts mixes token ids with whole prompts", "prompt")
        if isinstance(one, PromptDict):
            one = one.prompt if one.prompt_token_ids is None else one.prompt_token_ids
        prompts.append(one)
    return prompts


def _tool_calls(choice: Delta) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = []
    for kind, text in choice.parts:
        if kind == "call":
            function = {"name": text, "arguments": ""}
            calls.append({"id": new_id("call_"), "type": "function", "function": function})
        elif kind == "arguments":
            calls[-1]["function"]["arguments"] += text
    return calls


async def _collect(generation: Generation, on_finish: Callable[[], object]) -> list[Delta]:
    """It holds no `LLM`, whose finalizer would wait for ever if it ran on the loop's thread."""
    async with generation:
        return await generation.collect(on_finish)
