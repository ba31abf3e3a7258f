"""vLLM's routes for loading and unloading adapters."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from msgspec import Struct

from hookhost_lora.control import load_adapter, unload_adapter
from hookspecs import ApiContext
from hookspecs.validation import convert, openapi_body, openapi_reply


class Unload(Struct, frozen=True):
    lora_name: str


class Load(Unload, frozen=True):
    lora_path: str
    load_inplace: bool = False


class Done(Struct):
    message: str


def admin_routes(api: ApiContext) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/load_lora_adapter", openapi_extra=openapi_body(Load) | openapi_reply(Done))
    async def load_lora_adapter(request: Request) -> Response:
        body = convert(await api.read_body(request), Load)
        await load_adapter(api, body.lora_name, body.lora_path, body.load_inplace)
        return JSONResponse({"message": f"loaded the adapter {body.lora_name!r}"})

    @router.post(
        "/v1/unload_lora_adapter", openapi_extra=openapi_body(Unload) | openapi_reply(Done)
    )
    async def unload_lora_adapter(request: Request) -> Response:
        body = convert(await api.read_body(request), Unload)
        await unload_adapter(api, body.lora_name)
        return JSONResponse({"message": f"unloaded the adapter {body.lora_name!r}"})

    return router
