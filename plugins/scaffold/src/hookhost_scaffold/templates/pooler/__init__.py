"""A hookhost plugin that gives the mean of a prompt's hidden states."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Literal

import msgspec

from hookspecs import (
    ApiContext,
    GenerateRequest,
    Plugin,
    Pooler,
    RequestError,
    SamplingParams,
    hookimpl,
)
from hookspecs.validation import convert, openapi_body

if TYPE_CHECKING:
    from fastapi import APIRouter
    from torch import Tensor


class Body(msgspec.Struct):
    prompt: str | list[int]


class MeanPooling(Plugin):
    """Give the mean of a prompt's hidden states at POST /my_plugin/pool."""

    requires_api = (1, 1)
    rows: Literal["last", "all"] = "all"
    max_length = None

    @hookimpl
    def host_pooler(self) -> Pooler:
        """To add a head, take the argument `builder`, and declare its weights there."""
        return self

    def pool(self, request: GenerateRequest, hidden: "Tensor") -> "Tensor":
        # Unlike `sum` and `mean`, `cumsum` adds in one order on any number of threads.
        return hidden.cumsum(0)[-1] / len(hidden)

    @hookimpl
    def host_routes(self, api: ApiContext) -> "APIRouter":
        from fastapi import APIRouter, Request, Response  # Only the API process needs it.

        router = APIRouter()

        @router.post("/my_plugin/pool", openapi_extra=openapi_body(Body))
        async def pool(request: Request) -> Response:
            prompt = convert(await api.read_body(request), Body).prompt
            return api.reply(pooled(api, prompt), stream=False)

        return router


async def pooled(api: ApiContext, prompt: str | list[int]) -> AsyncGenerator[bytes]:
    request = GenerateRequest(
        request_id="pool",
        prompt_token_ids=api.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt,
        sampling=SamplingParams(max_tokens=0),
        pooling="my_plugin",
    )
    async with aclosing(api.generate(request)) as outputs:
        async for output in outputs:
            if output.pooled is None:
                raise RequestError("the request was aborted", status=503)
            yield msgspec.json.encode({"vector": output.pooled})
