"""What the host hands a plugin in each process."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from hookspecs.chat import ChatOutput, ChatTemplate
from hookspecs.config import Config
from hookspecs.decoding import DraftModel
from hookspecs.errors import RequestError
from hookspecs.generate import GenerateOutput, GenerateRequest, SamplingParams
from hookspecs.scheduling import StepReport

if TYPE_CHECKING:
    import torch
    from fastapi import Request, Response
    from prometheus_client import Counter, Gauge, Histogram

PauseMode = Literal["abort", "wait", "keep"]
"""What a pause does with running requests: end them, let them finish, or freeze them."""


class Metrics(Protocol):
    """Makes prometheus-client metrics that `/metrics` serves under the host's prefix."""

    def counter(self, name: str, help: str, labels: Sequence[str] = ()) -> Counter: ...

    def gauge(self, name: str, help: str, labels: Sequence[str] = ()) -> Gauge: ...

    def histogram(
        self, name: str, help: str, buckets: Sequence[float], labels: Sequence[str] = ()
    ) -> Histogram: ...


class Context(Protocol):
    """Bound to one plugin in one process."""

    @property
    def config(self) -> Config:
        """In a worker, it is as given: `auto` and None are not yet replaced by what was chosen."""

    @property
    def metrics(self) -> Metrics: ...

    @property
    def runtime_dir(self) -> Path:
        """A private folder that the plugin's processes share. It is removed at shutdown."""

    def defer(self, cleanup: Callable[[], object]) -> None:
        """Run `cleanup` at shutdown or after a failed start, the last deferred first.

        In the engine and the workers, each runs on a thread of its own, and is abandoned after at
        most 5 seconds. An exception is logged. The teardown goes on, with the same exit status.
        """

    def fail(self, reason: str) -> None:
        """Stop the server with an error. Safe from any thread, even while a step is stuck.

        Once a shutdown has begun, it reports nothing, unless a clean-up in the engine or a worker
        calls it. The server then prints the reason after the teardown, and exits with status 1.
        """


class Encoding(Protocol):
    """The tokens of a text, or of a pair of texts."""

    @property
    def ids(self) -> list[int]: ...

    @property
    def type_ids(self) -> list[int]: ...

    @property
    def sequence_ids(self) -> list[int | None]:
        """Which text each token comes from, or None if the tokenizer has added it."""


class Tokenizer(Protocol):
    """The model's. Any thread may call it, and a long text should go to `asyncio.to_thread`."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens are spelt out."""

    def encode_batch(self, texts: Sequence[str | tuple[str, str]]) -> Sequence[Encoding]:
        """For a pooler. Unlike `encode`, it keeps an end token that the tokenizer appends."""


class ApiContext(Context, Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def model_dir(self) -> Path:
        """The folder with the model's config.json. Since API 1.1."""

    @property
    def chat_template(self) -> ChatTemplate:
        """Since API 1.1."""

    def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateOutput]:
        """Stream a request's tokens, as `/v1/completions` would. Its `n` must be 1.

        It passes the queue limit, every plugin's wrapper and validation, any of which may raise
        `RequestError`. Closing the stream aborts it. The host makes `request_id` unique with a
        suffix. Within a wrapper, call the `generate` that the hook was given instead.
        """

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        sampling: SamplingParams | None = None,
        *,
        fields: Mapping[str, Any] | None = None,
        id_prefix: str = "chat-",
        clamp: bool = False,
    ) -> AsyncGenerator[ChatOutput]:
        """Stream one reply as `/v1/chat/completions` would, with reasoning and calls parsed.

        `messages` and `tools` have that route's JSON shapes, and `fields` are any others of its
        body, such as `model` or `tool_choice`. They override `sampling`, without which the
        model's defaults apply. `n` above 1 and logprobs are refused. With `clamp`, a `max_tokens`
        that the context has no room for becomes None, and the reply ends where the context does.

        It is checked and aborted as `generate` is, and a `RequestError` names that route's field.
        An `image_url` part may have a `place`, which is what an error about it then calls it.
        """

    async def tokenize_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        fields: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt that `chat` would make of these, even if it is too long. Since API 1.1."""

    async def read_body(self, request: Request) -> dict[str, Any]:
        """In a route: the JSON object, read with the limits and errors of the host's own routes.

        Null fields are dropped, `model` is checked, and the session headers become fields.
        """

    def reply(
        self,
        chunks: AsyncGenerator[bytes],
        *,
        stream: bool,
        summary: Callable[[], str] = str,
        keep_alive: Callable[[], bytes] | None = None,
    ) -> Response:
        """In a route: a response that closes `chunks` as soon as the client disconnects.

        The chunks are one JSON body, or with `stream`, server-sent events. An exception becomes an
        error response, unless a stream has yielded: then yield an error event first, and raise.
        `summary` is added to the request's log line at the end, so keep the client's text out.
        In events, U+0085, U+2028 and U+2029 become JSON escapes, as some clients end lines at them.
        After its first chunk, a silent stream sends comments, or the events of `keep_alive`.
        """

    def shape_errors(self, path: str, shape: Callable[[RequestError], object]) -> None:
        """Let `shape` give the JSON body of each error response at `path` or below. Since API 1.1.

        That includes the host's own, such as a 401 or a 413. Call this in a hook.
        """

    async def call_engine(
        self, name: str, arguments: Mapping[str, object] | None = None, /, **kwargs: object
    ) -> Any:
        """Call what this plugin exposed in the engine. Values travel as MessagePack.

        The function's arguments may be given as a mapping or as keywords, as in `call_workers`.
        A `RequestError` raised there is raised here; any other error becomes one with status 500.
        """

    async def call_workers(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        timeout: float = 300,  # noqa: ASYNC109
        drain: bool = False,
        **kwargs: object,
    ) -> list[Any]:
        """Call what this plugin exposed on every rank, and return each one's result.

        If it raises or outlasts `timeout` seconds, a `RequestError` names the rank. With `drain`,
        running requests finish first and new ones wait; it is refused while a pause keeps some.
        Cancelling the call during that wait withdraws it.
        """

    def on_refusal(self, listener: Callable[..., object]) -> None:
        """Call `listener` with the JSON body of each request that gets an error status.

        If it has a second required parameter, that gets a `RequestError` with the status, the field
        and the message. Wrappers never see a request whose fields are wrong. Call this in a hook,
        and keep the listener quick.
        """


class EngineContext(Context, Protocol):
    def expose(self, name: str, function: Callable[..., object]) -> None:
        """Let this plugin's `call_engine` call `function`. It runs between two steps."""

    def on_step(self, listener: Callable[[StepReport], object]) -> None:
        """Call `listener` after every step, on the engine's thread, so keep it quick.

        Any number of plugins may listen. An exception is logged once, and the engine goes on.
        """

    def clock(self) -> float:
        """Seconds on the clock of arrival times and step reports. Use no other."""

    def fingerprint(self) -> str:
        """A digest of the weights' current values, and of all else that decides the KV's bits.

        KV that was made under another fingerprint must not be used. It covers the host's version
        and the number of ranks, and a restart does not change it. Any thread may call it.
        """

    def unsharded_fingerprint(self) -> str:
        """As `fingerprint`, but the same for any number of ranks. Since API 1.1.

        KV under it differs only by rounding. It is for a plugin that has a KV connector: without
        one, or if the ranks were given different weights, it depends on their number too.
        """

    @property
    def kept_requests(self) -> int:
        """Unfinished requests that a pause has frozen. Weights cannot change while there are."""


class WorkerContext(Context, Protocol):
    """Only rank 0's metrics are served."""

    @property
    def rank(self) -> int: ...

    @property
    def local_rank(self) -> int:
        """Among the ranks on this machine."""

    @property
    def world_size(self) -> int: ...

    @property
    def device(self) -> torch.device:
        """It is chosen after `host_worker_prepare`, and until then this is the CPU."""

    @property
    def tp_group(self) -> torch.distributed.ProcessGroup | None:
        """With several ranks, torch.distributed's default group. The model uses another."""

    def expose(self, name: str, function: Callable[..., object]) -> None:
        """Let this plugin's `call_workers` call `function`, between two steps.

        It runs on a thread of its own, whose current GPU is the rank's, as do `defer`'s functions.
        After its timeout it runs on, but can load no weights.
        """

    def open_model(self, name: str, quantization: Literal["int8"] | None = None) -> DraftModel:
        """Load a draft model whole on this rank. Call it in `host_model_loaded`. Since API 1.1.

        `name` is what `host serve` takes. Another vocabulary than the served model's is refused.
        Other plugins that supply models, checkpoints or families get a second instance for it.
        """
