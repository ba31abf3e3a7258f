"""`POST /tokenize` and `POST /detokenize`."""

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from hookspecs import RequestError
from hookspecs.generate import TokenId
from hookspecs.validation import openapi_body
from host.api.body import read_body
from host.api.errors import json_response
from host.frontend.conversation import Chat
from host.frontend.fields import Fields
from host.frontend.frontend import Frontend

MAX_CHARACTERS = 2**22


class TokenizeBody(Struct, frozen=True):
    """Or the fields of a chat."""

    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Struct, frozen=True):
    tokens: list[TokenId]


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
        text = body.render(frontend.template) if isinstance(body, Chat) else body.prompt
        if len(text) > MAX_CHARACTERS:
            problem = f"the text has {len(text)} characters, and the limit is {MAX_CHARACTERS}"
            raise RequestError(problem, "messages" if isinstance(body, Chat) else "prompt")
        tokens = tokenizer.encode(text, body.add_special_tokens)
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

    @router.post("/tokenize", openapi_extra=openapi_body(TokenizeBody, Options))
    async def tokenize(request: Request) -> Response:
        return await read_body(frontend, request, encode)

    @router.post("/detokenize", openapi_extra=openapi_body(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        return await read_body(frontend, request, decode)

    return router
