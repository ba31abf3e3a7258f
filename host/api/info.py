"""The routes that generate nothing."""

import asyncio
import time
from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from host.api.bodies import Chat, DetokenizeBody, TokenizeBody, read_fields, require_model, take
from host.api.errors import json_response
from host.api.frontend import Frontend


def info_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()
    tokenizer, max_model_len = frontend.tokenizer, frontend.config.max_model_len
    model = {
        "id": frontend.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "hookhost",
        "max_model_len": max_model_len,
    }

    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        require_model(name, frontend.model_name)
        return json_response(model)

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        fields = await read_fields(request, frontend.model_name)
        if "messages" in fields:
            tokens = await asyncio.to_thread(take(fields, Chat).encode, tokenizer)
        else:
            body = take(fields, TokenizeBody)
            tokens = await asyncio.to_thread(tokenizer.encode, body.prompt, body.add_special_tokens)
        return json_response(
            {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens}
        )

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        tokens = take(await read_fields(request, frontend.model_name), DetokenizeBody).tokens
        frontend.admission.require_tokens("tokens", tokens)
        return json_response({"prompt": tokenizer.decode(tokens)})

    @router.get("/health")
    async def health() -> Response:
        frontend.engine.require_alive()
        return json_response({"status": "ok"})

    @router.get("/version")
    async def get_version() -> Response:
        return json_response({"version": version("hookhost")})

    @router.get("/metrics")
    async def metrics() -> Response:
        text = frontend.metrics.render() + await frontend.engine.metrics()
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    return router
