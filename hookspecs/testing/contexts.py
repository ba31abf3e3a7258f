"""Contexts for calling a plugin's hooks without a server. Each records what the plugin did."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from msgspec import msgpack

from hookspecs.chat import ChatOutput, ChatTemplate, Part, Usage
from hookspecs.config import Config
from hookspecs.context import Encoding, Tokenizer
from hookspecs.decoding import DraftModel
from hookspecs.errors import ConfigError, RequestError
from hookspecs.generate import GenerateOutput, GenerateRequest, SamplingParams
from hookspecs.metrics import Registry
from hookspecs.scheduling import StepReport
from hookspecs.testing.chat import FakeTemplate
from hookspecs.testing.clock import FakeClock

if TYPE_CHECKING:
    import torch
    from fastapi import Request, Response

    from hookspecs.weights import WeightUpdate


class FakeContext:
    """A `Context`. Keywords are fields of its `config`.

    The end of a `with` block runs what was deferred. Unlike the host, it raises their errors.
    """

    def __init__(self, **config: Any) -> None:
        self.config = Config(**config)
        self.metrics = Registry(self.config.metrics_prefix)
        self.failures: list[str] = []
        self.exposed: dict[str, Callable[..., object]] = {}
        self._folders, self._deferred = ExitStack(), ExitStack()

    @cached_property
    def runtime_dir(self) -> Path:
        return Path(self._folders.enter_context(TemporaryDirectory(prefix="hookhost-")))

    def defer(self, cleanup: Callable[[], object]) -> None:
        self._deferred.callback(cleanup)

    def fail(self, reason: str) -> None:
        self.failures.append(reason)

    def close(self) -> None:
        with self._folders:
            self._deferred.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class FakeEngine(FakeContext):
    """An `EngineContext`. Change `weights` to give it another fingerprint."""

    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        self.clock = FakeClock()
        self.weights = "the first weights"
        self.kept_requests = 0
        self.step_listeners: list[Callable[[StepReport], object]] = []

    def on_step(self, listener: Callable[[StepReport], object]) -> None:
        self.step_listeners.append(listener)

    def expose(self, name: str, function: Callable[..., object]) -> None:
        self.exposed[name] = function

    def fingerprint(self) -> str:
        return self.weights

    def unsharded_fingerprint(self) -> str:
        return f"all of {self.weights}"


class FakeWorker(FakeContext):
    """A `WorkerContext` on the CPU, without a process group. `open_model` looks in `models`."""

    tp_group: torch.distributed.ProcessGroup | None = None

    def __init__(self, rank: int = 0, **config: Any) -> None:
        super().__init__(**config)
        self.rank = self.local_rank = rank
        self.world_size = self.config.tensor_parallel_size
        self.models: dict[str, DraftModel] = {}

    @property
    def device(self) -> torch.device:
        import torch

        return torch.device("cpu")

    def open_model(self, name: str, quantization: Literal["int8"] | None = None) -> DraftModel:
        if name not in self.models:
            raise ConfigError(f"the draft model {name} is not among this FakeWorker's models")
        return self.models[name]

    def expose(self, name: str, function: Callable[..., object]) -> None:
        self.exposed[name] = function


class _Encoding(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    sequence_ids: list[int | None]


class _ByteTokenizer:
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(text.encode())

    def decode(self, token_ids: Sequence[int]) -> str:
        return bytes(token_ids).decode(errors="replace")

    def encode_batch(self, texts: Sequence[str | tuple[str, str]]) -> Sequence[Encoding]:
        encodings = []
        for one in texts:
            parts = [one] if isinstance(one, str) else one
            types = [number for number, text in enumerate(parts) for _ in text.encode()]
            encodings.append(_Encoding(self.encode("".join(parts)), types, [*types]))
        return encodings


class FakeApi(FakeContext):
    """An `ApiContext`, whose calls reach what the plugin exposed to `engine` and `workers`.

    `generate` and `chat` record their request in `requests`, and reply with the text `answer`. A
    token is a byte. A request with `pooling` gets its tokens as the vector.
    """

    def __init__(
        self, engine: FakeEngine | None = None, workers: Sequence[FakeWorker] = (), **config: Any
    ) -> None:
        super().__init__(**config)
        self.engine = engine or FakeEngine(**config)
        self.workers = workers
        self.refusal_listeners: list[Callable[..., object]] = []
        self.error_shapes: dict[str, Callable[[RequestError], object]] = {}
        self.tokenizer: Tokenizer = _ByteTokenizer()
        self.answer = "Hello"
        self.model_dir = Path(self.config.model)
        self.chat_template: ChatTemplate = FakeTemplate("")
        self.requests: list[GenerateRequest] = []

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateOutput]:
        self.requests.append(request)
        if request.pooling:
            vector = [float(id) for id in request.prompt_token_ids]
            yield GenerateOutput(token_ids=[], finish_reason="length", pooled=vector)
        else:
            yield GenerateOutput(token_ids=self.tokenizer.encode(self.answer), finish_reason="stop")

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
        """`fields` become extensions."""
        prompt = await self.tokenize_chat(messages)
        name = f"{id_prefix}{len(self.requests)}"
        request = GenerateRequest(
            request_id=name,
            call_id=name,
            prompt_token_ids=prompt,
            sampling=sampling or SamplingParams(),
            extensions=fields or {},
        )
        self.requests.append(request)
        yield ChatOutput(request=request, usage=Usage(prompt_tokens=len(prompt)))
        length = len(self.tokenizer.encode(self.answer))
        yield ChatOutput(
            request=request,
            usage=Usage(prompt_tokens=len(prompt), output_tokens=length),
            parts=[Part("content", self.answer)],
            finish_reason="stop",
        )

    async def tokenize_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        fields: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The messages' contents, a line each."""
        return self.tokenizer.encode("\n".join(str(one.get("content", "")) for one in messages))

    def shape_errors(self, path: str, shape: Callable[[RequestError], object]) -> None:
        self.error_shapes[path] = shape

    async def read_body(self, request: Request) -> dict[str, Any]:
        return {name: value for name, value in (await request.json()).items() if value is not None}

    def reply(
        self,
        chunks: AsyncGenerator[bytes],
        *,
        stream: bool,
        summary: Callable[[], str] = str,
        keep_alive: Callable[[], bytes] | None = None,
    ) -> Response:
        from fastapi.responses import StreamingResponse

        kind = "text/event-stream" if stream else "application/json"
        return StreamingResponse(chunks, media_type=kind)

    async def call_engine(
        self, name: str, arguments: Mapping[str, object] | None = None, /, **kwargs: object
    ) -> Any:
        return _call(self.engine, name, dict(arguments or {}, **kwargs))

    async def call_workers(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        timeout: float = 300,  # noqa: ASYNC109
        drain: bool = False,
        **kwargs: object,
    ) -> list[Any]:
        return [_call(worker, name, dict(arguments or {}, **kwargs)) for worker in self.workers]

    def on_refusal(self, listener: Callable[..., object]) -> None:
        self.refusal_listeners.append(listener)


class FakeModel:
    """A `Model`, whose `weights` change as soon as an update is applied, as do `variants`."""

    def __init__(self, weights: Mapping[str, torch.Tensor] | None = None) -> None:
        self.weights = dict(weights or {})
        self.variants: dict[str, Mapping[str, tuple[torch.Tensor, torch.Tensor]]] = {}

    @property
    def weight_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self.weights.items()}

    def get_parameter(self, name: str) -> torch.Tensor:
        if name not in self.weights:
            raise RequestError(f"the model has no weight {name!r}")
        return self.weights[name].clone()

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self.get_parameter(name)) for name in self.weights)

    def new_update(self) -> WeightUpdate:
        return _Update(self)

    def load_weights(
        self, weights: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
    ) -> set[str]:
        update = _Update(self)
        for name, tensor in dict(weights).items():
            update.add(name, tensor)
        update.apply()
        return set(update.staged)

    @property
    def variant_names(self) -> Sequence[str]:
        return list(self.variants)

    def add_variant(
        self, name: str, matrices: Mapping[str, tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        for weight, (a, b) in matrices.items():
            _Update(self).check(weight, (len(b), a.shape[1]), a.dtype)
        self.variants[name] = dict(matrices)

    def remove_variant(self, name: str) -> None:
        self.variants.pop(name, None)


class _Update:
    def __init__(self, model: FakeModel) -> None:
        self.staged: dict[str, torch.Tensor] = {}
        self._model = model

    def check(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        if self._model.weight_shapes.get(name) != tuple(shape) or not dtype.is_floating_point:
            raise RequestError(f"the model takes no {name} of shape {tuple(shape)} and {dtype}")

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.check(name, tensor.shape, tensor.dtype)
        self.staged[name] = tensor.clone()

    def add_folder(self, folder: Path) -> None:
        from safetensors.torch import load_file

        for path in folder.glob("*.safetensors"):
            for name, tensor in load_file(path).items():
                self.add(name, tensor)

    def apply(self) -> None:
        self._model.weights |= self.staged


def _call(context: FakeContext, name: str, arguments: Mapping[str, object]) -> Any:
    """Through MessagePack both ways, as between processes."""
    result = context.exposed[name](**msgpack.decode(msgpack.encode(arguments)))
    return msgpack.decode(msgpack.encode(result))
