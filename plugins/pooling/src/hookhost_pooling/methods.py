"""`LLM.embed`, `LLM.score` and `LLM.rerank`. The first two give vLLM's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from hookhost_pooling.schemas import Inputs, Text, each_input, each_text
from hookhost_pooling.service import Call, Service, best_first
from hookhost_pooling.settings import EmbedSettings, Settings
from hookspecs import ApiContext, RequestError
from hookspecs.generate import Length
from hookspecs.validation import convert, suggest


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class ScoringRequestOutput:
    outputs: ScoringOutput
    prompt_token_ids: list[int]


@dataclass(frozen=True)
class RerankResult:
    index: int
    relevance_score: float
    document: str


class Methods:
    """Keywords are the routes' fields, and `extensions`, which holds those that plugins read."""

    def __init__(self, api: ApiContext) -> None:
        self._service = Service(api)

    async def embed(
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], **fields: Any
    ) -> list[EmbeddingRequestOutput]:
        """A vector for a text or a list of token ids, or for each of several."""
        inputs = each_input(_checked("prompts", prompts, Inputs), "prompts")
        return [
            EmbeddingRequestOutput(EmbeddingOutput(vector.tolist()), token_ids, cached)
            for vector, token_ids, cached in await self._service.embed(
                inputs, _call(fields, EmbedSettings, "prompts")
            )
        ]

    async def score(
        self, queries: str | Sequence[str], documents: str | Sequence[str], **fields: Any
    ) -> list[ScoringRequestOutput]:
        """A score for each document, against the one query or against its own."""
        texts = _texts("queries", queries), _texts("documents", documents)
        scores = await self._service.score(*texts, _call(fields, Settings, "documents"))
        return [ScoringRequestOutput(ScoringOutput(one.score), one.token_ids) for one in scores]

    async def rerank(
        self, query: str, documents: Sequence[str], top_n: int | None = None, **fields: Any
    ) -> list[RerankResult]:
        """The documents, or the `top_n` of them, with the most relevant first."""
        query, top_n = _checked("query", query, str), _checked("top_n", top_n, Length | None)
        texts = _texts("documents", documents)
        scores = await self._service.score([query], texts, _call(fields, Settings, "documents"))
        return [RerankResult(i, scores[i].score, texts[i]) for i in best_first(scores, top_n)]


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # As numpy's, torch's and pandas' values have.
        raise RequestError(f"a {type(value).__name__} is not plain data")
    return value.tolist()


def _checked(name: str, value: object, kind: Any) -> Any:
    try:
        return convert(msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=_plain), kind)
    except RequestError as error:
        raise RequestError(f"{name}: {error}", name) from None


def _texts(name: str, given: object) -> list[str]:
    return each_text(_checked(name, given, str | list[str | Text]))


def _call(fields: dict[str, Any], kind: type[Settings], field: str) -> Call:
    extensions = _checked("extensions", fields.pop("extensions", {}), dict[str, Any])
    fields.pop("use_tqdm", None)  # It changes no result.
    for name in sorted(fields.keys() - {*kind.__struct_fields__}):
        raise RequestError(f"unknown field `{name}`{suggest(name, kind.__struct_fields__)}", name)
    return Call(convert(msgspec.to_builtins(fields, enc_hook=_plain), kind), extensions, field)
