"""`POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from hookspecs.generate import TokenId
from hookspecs.validation import openapi_body, openapi_reply
from host.api.body import read_body
from host.api.errors import json_response
from host.api.schemas import Detokenized, Tokenized, TokenizerInfo
from host.frontend.conversation import Chat
from host.frontend.fields import Fields
from host.frontend.frontend import Frontend

MAX_TOKENS = 2**20


class TokenizeBody(Struct, frozen=True):
    """Or the fields of a chat."""

    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Struct, frozen=True):
    tokens: Annotated[list[TokenId], Meta(max_length=MAX_TOKENS)]


class Options(Struct, frozen=True):
    model: str | None = None
    return_token_strs: bool = False


def token_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()
    tokenizer = frontend.tokenizer

    def encode(fields: Fields) -> Response:
        body = fields.take(Chat) if "messages" in fields.given else fields.take(TokenizeBody)
        options = fields.take(Options)
        fields.rest()
        if isinstance(body, Chat):
            tokens = body.tokenize(frontend)
        else:
            tokens = frontend.prompts.tokenize(body.prompt, body.add_special_tokens, "prompt")
        reply: dict[str, object] = {
            "count": len(tokens),
            "max_model_len": frontend.config.max_model_len,
            "tokens": tokens,
        }
        if options.return_token_strs:
            reply["token_strs"] = [tokenizer.token_text(token) for token in tokens]
        return json_response(reply)

    def decode(fields: Fields) -> Response:
        tokens = fields.take(DetokenizeBody).tokens
        fields.take(Options)
        fields.rest()
        frontend.validator.require_tokens("tokens", tokens)
        return json_response({"prompt": tokenizer.decode(tokens)})

    @router.post(
        "/tokenize", openapi_extra=openapi_body(TokenizeBody, Options) | openapi_reply(Tokenized)
    )
    async def tokenize(request: Request) -> Response:
        return await read_body(frontend, request, encode)

    @router.post(
        "/detokenize", openapi_extra=openapi_body(DetokenizeBody) | openapi_reply(Detokenized)
    )
    async def detokenize(request: Request) -> Response:
        return await read_body(frontend, request, decode)

    @router.get("/tokenizer_info", openapi_extra=openapi_reply(TokenizerInfo))
    async def tokenizer_info() -> Response:
        pretrained = tokenizer.pretrained
        return json_response(
            TokenizerInfo(
                tokenizer_class=type(pretrained).__name__,
                model_max_length=frontend.validator.max_model_len,
                chat_template=pretrained.chat_template,
                bos_token=pretrained.bos_token,
                eos_token=pretrained.eos_token,
                pad_token=pretrained.pad_token,
                unk_token=pretrained.unk_token,
            )
        )

    return router
