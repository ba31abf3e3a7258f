"""The routes that `--admin` adds."""

import msgspec
from fastapi import APIRouter, Request, Response

from hookspecs import PauseMode
from hookspecs.validation import convert
from host.api.errors import json_response
from host.frontend.frontend import Frontend


class PauseQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = False


def admin_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        await frontend.engine.call("reset_prefix_cache")
        return json_response({"success": True})

    @router.post("/pause")
    async def pause(request: Request) -> Response:
        query = convert(dict(request.query_params), PauseQuery, strict=False)
        await frontend.pause("wait" if query.wait_for_inflight_requests else query.mode)
        if query.clear_cache:
            await frontend.engine.call("reset_prefix_cache")
        return json_response({"status": "paused"})

    @router.post("/resume")
    async def resume() -> Response:
        await frontend.engine.call("resume")
        return json_response({"status": "resumed"})

    @router.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": await frontend.engine.call("is_paused")})

    @router.get("/server_info")
    async def server_info() -> Response:
        config = msgspec.structs.asdict(frontend.config)
        del config["api_key"]
        plugins = frontend.plugins.shown
        return json_response({"config": config, "backend": frontend.backend, "plugins": plugins})

    return router
