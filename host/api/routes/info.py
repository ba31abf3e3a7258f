"""The routes that describe the server."""

import time
from importlib.metadata import version

from fastapi import APIRouter, Response

from hookspecs.validation import openapi_reply
from host.api.errors import json_response
from host.api.schemas import Model, Models
from host.frontend.frontend import Frontend


def info_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()
    model = {
        "id": frontend.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "hookhost",
        "max_model_len": frontend.config.max_model_len,
    }

    def described(variant: str | None) -> dict[str, object]:
        return {**model, "id": variant, "parent": frontend.model_name} if variant else {**model}

    @router.get("/v1/models", openapi_extra=openapi_reply(Models))
    async def models() -> Response:
        data = [model, *map(described, frontend.engine.variants)]
        return json_response({"object": "list", "data": data})

    @router.get("/v1/models/{name:path}", openapi_extra=openapi_reply(Model))
    async def one_model(name: str) -> Response:
        return json_response(described(frontend.variant_of(name)))

    @router.get("/health")
    async def health() -> Response:
        frontend.engine.require_healthy()
        return json_response({"status": "ok"})

    @router.get("/version")
    async def get_version() -> Response:
        return json_response({"version": version("hookhost")})

    @router.get("/metrics")
    async def metrics() -> Response:
        text = frontend.metrics.render() + await frontend.engine.metrics()
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    return router
