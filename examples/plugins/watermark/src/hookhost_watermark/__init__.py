"""A green-list watermark (Kirchenbauer et al., 2023), with a route that detects it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

import hookspecs
from hookhost_watermark.green_list import GreenList
from hookspecs import (
    ApiContext,
    ConfigError,
    Generate,
    GenerateOutput,
    GenerateRequest,
    LogitsProcessor,
    Plugin,
    RequestError,
    hookimpl,
    option,
)
from hookspecs.validation import convert, openapi_body

if TYPE_CHECKING:
    from fastapi import APIRouter
    from torch import Tensor

FIELD = "watermark"


class DetectBody(Struct):
    text: Annotated[str, Meta(max_length=2**20)]


class Watermark(Plugin):
    """Watermark the replies that ask for it, and detect the mark at POST /watermark/detect."""

    requires_api = (1, 1)

    class Options(hookspecs.Options, frozen=True):
        watermark_key: Annotated[
            str, option("The secret that chooses the green lists. Required.", changes_results=True)
        ] = ""
        watermark_share: Annotated[
            Annotated[float, Meta(ge=0.01, le=0.99)],
            option("The share of the vocabulary that is green.", changes_results=True),
        ] = 0.25
        watermark_bias: Annotated[
            Annotated[float, Meta(gt=0, le=100)],
            option("What is added to the logits of green tokens.", changes_results=True),
        ] = 2.0

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._green = GreenList(options.watermark_key, options.watermark_share)

    @hookimpl
    def host_check_config(self) -> None:
        if not self.options.watermark_key:
            raise ConfigError("give it a secret with --watermark-key")

    @hookimpl
    def host_wrap_generate(self, generate: Generate) -> Generate:
        def checked(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
            if not isinstance(request.extensions.get(FIELD, False), bool):
                raise RequestError(f"{FIELD} must be true or false", FIELD)
            return generate(request)

        return checked

    @hookimpl
    def host_logits_processor(self) -> LogitsProcessor:
        return self

    def wants(self, request: GenerateRequest) -> bool:
        return bool(request.extensions.get(FIELD))

    def apply(self, request: GenerateRequest, tokens: Sequence[int], row: "Tensor") -> None:
        import torch  # Only the worker needs it.

        green = torch.from_numpy(self._green.after(tokens[-1], len(row))).to(row.device)
        row += green * self.options.watermark_bias

    @hookimpl
    def host_routes(self, api: ApiContext) -> "APIRouter":
        from fastapi import APIRouter, Request

        router = APIRouter()

        @router.post("/watermark/detect", openapi_extra=openapi_body(DetectBody))
        async def detect(request: Request) -> dict[str, bool | int | float]:
            text = convert(await api.read_body(request), DetectBody).text
            return await asyncio.to_thread(
                lambda: self._green.detect(api.tokenizer.encode(text, add_special_tokens=False))
            )

        return router
