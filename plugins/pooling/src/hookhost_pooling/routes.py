"""`/v1/embeddings`, `/v1/rerank` and `/score`."""

import asyncio
import base64
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence, Sized
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response

from hookhost_pooling import schemas
from hookhost_pooling.schemas import EmbeddingsBody, RerankBody, ScoreBody, each_input, each_text
from hookhost_pooling.service import Call, Pooled, Score, Service, Vector, best_first
from hookhost_pooling.settings import Settings
from hookspecs import ApiContext, RequestError
from hookspecs.validation import convert, openapi_body, openapi_reply

Body = TypeVar("Body", bound=Settings)
Fields = dict[str, Any]

EMBEDDINGS = openapi_body(EmbeddingsBody) | openapi_reply(schemas.EmbeddingsReply)
RERANK = openapi_body(RerankBody) | openapi_reply(schemas.RerankReply)
SCORE = openapi_body(ScoreBody) | openapi_reply(schemas.ScoreReply)

UNSUPPORTED = {
    # Other servers' fields that would change the result, and what to do instead.
    "messages": "send input",
    "instruction": "write it into the text, or use prompt_name",
    "input_type": "use prompt_name",
    "chat_template_kwargs": "leave it out",
    "max_tokens_per_doc": "use truncate_prompt_tokens",
    "max_tokens_per_query": "use truncate_prompt_tokens",
    "max_chunks_per_doc": "split the documents first",
    "rank_fields": "send each document as one text",
}
MOST_EXTENSION_BYTES = 2**14
"""Each input takes its own copy to the engine."""


class Handlers:
    def __init__(self, api: ApiContext) -> None:
        self._config, self._service = api.config, Service(api)

    async def embeddings(self, body: EmbeddingsBody, rest: Fields) -> schemas.Reply:
        self._require_count(inputs := each_input(body.input, "input"), "input")
        results = await self._service.embed(inputs, Call(body, rest, "input"))
        write = _base64 if body.encoding_format == "base64" else lambda vector: vector.tolist()
        data = [
            schemas.Embedding(index=i, embedding=write(r.vector)) for i, r in enumerate(results)
        ]
        return schemas.EmbeddingsReply(data=data, **self._head("embd", results))

    async def rerank(self, body: RerankBody, rest: Fields) -> schemas.Reply:
        self._require_count(texts := each_text(body.documents), "documents")
        scores = await self._service.score([body.query], texts, Call(body, rest, "documents"))
        results = [
            schemas.Ranked(
                i, scores[i].score, schemas.Text(texts[i]) if body.return_documents else None
            )
            for i in best_first(scores, body.top_n)
        ]
        return schemas.RerankReply(results=results, **self._head("rerank", scores))

    async def score(self, body: ScoreBody, rest: Fields) -> schemas.Reply:
        (_, queries), (field, texts) = (
            body.texts("queries", "text_1"),
            body.texts("documents", "text_2"),
        )
        self._require_count(texts, field)
        scores = await self._service.score(queries, texts, Call(body, rest, field))
        data = [schemas.Scored(index=index, score=one.score) for index, one in enumerate(scores)]
        return schemas.ScoreReply(data=data, **self._head("score", scores))

    def _require_count(self, inputs: Sized, field: str) -> None:
        most = self._config.max_num_seqs + self._config.max_queued_requests
        if not len(inputs):
            raise RequestError(f"{field} is an empty list", field)
        if len(inputs) > most:
            limit = f"{most} at once, by --max-num-seqs and --max-queued-requests"
            raise RequestError(
                f"{field} has {len(inputs)} items, and the server takes {limit}", field
            )

    def _head(self, prefix: str, results: Sequence[Pooled | Score]) -> Fields:
        tokens = sum(len(one.token_ids) for one in results)
        return {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": self._config.served_model_name or self._config.model,
            "usage": schemas.Usage(tokens, tokens),
        }


def _base64(vector: Vector) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _parse(given: Fields, kind: type[Body]) -> tuple[Body, Fields]:
    """The body, and the fields that are left for plugins."""
    rest = {name: value for name, value in given.items() if name not in kind.__struct_fields__}
    for name in sorted(rest.keys() & UNSUPPORTED):
        raise RequestError(f"{name} is not supported; {UNSUPPORTED[name]}", name)
    body = convert(given, kind)
    if (size := len(msgspec.json.encode(rest))) > MOST_EXTENSION_BYTES:
        raise RequestError(f"unknown fields take {size} bytes, of at most {MOST_EXTENSION_BYTES}")
    return body, rest


def pooling_routes(api: ApiContext) -> APIRouter:
    router, handlers = APIRouter(), Handlers(api)

    async def reply(
        request: Request, kind: type[Body], handle: Callable[[Body, Fields], Awaitable[object]]
    ) -> Response:
        async def answer(given: Fields) -> AsyncGenerator[bytes]:
            yield msgspec.json.encode(await handle(*await asyncio.to_thread(_parse, given, kind)))

        return api.reply(answer(await api.read_body(request)), stream=False)

    @router.post("/v1/embeddings", openapi_extra=EMBEDDINGS)
    async def embeddings(request: Request) -> Response:
        return await reply(request, EmbeddingsBody, handlers.embeddings)

    @router.post("/v1/rerank", openapi_extra=RERANK)
    @router.post("/v2/rerank", openapi_extra=RERANK)
    @router.post("/rerank", openapi_extra=RERANK)
    async def rerank(request: Request) -> Response:
        return await reply(request, RerankBody, handlers.rerank)

    @router.post("/score", openapi_extra=SCORE)
    @router.post("/v1/score", openapi_extra=SCORE)
    async def score(request: Request) -> Response:
        return await reply(request, ScoreBody, handlers.score)

    return router
