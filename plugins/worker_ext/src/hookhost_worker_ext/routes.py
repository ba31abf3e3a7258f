"""vLLM's routes for RPC and weight updates."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

import msgspec
from fastapi import APIRouter, Request, Response

from hookhost_worker_ext.bodies import Finish, FromDisk, Init, Rpc, Update, checked
from hookhost_worker_ext.control import Control
from hookspecs import ApiContext, RequestError

T = TypeVar("T")


async def _read(request: Request, kind: type[T]) -> T:
    data = (await request.body()).removeprefix(b"\xef\xbb\xbf").strip()
    try:
        return checked(msgspec.json.decode(data or b"{}"), kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the body is not JSON: {error}") from None


def _reply(**fields: object) -> Response:
    try:
        return Response(msgspec.json.encode(fields), media_type="application/json")
    except TypeError as error:
        raise RequestError(f"the result is not JSON: {error}", status=500) from None


def admin_routes(api: ApiContext, control: Control) -> APIRouter:
    router = APIRouter()

    def while_connected(update: Callable[[], Awaitable[None]]) -> Response:
        """An update whose caller has left must neither hold requests nor be applied later."""

        async def body() -> AsyncGenerator[bytes]:
            await update()
            yield msgspec.json.encode({"message": f"serving version {control.weight_version}"})

        return api.reply(body(), stream=False)

    @router.post("/collective_rpc")
    async def collective_rpc(request: Request) -> Response:
        rpc = await _read(request, Rpc)
        return _reply(results=await control.collective_rpc(**msgspec.structs.asdict(rpc)))

    @router.get("/get_world_size")
    async def get_world_size() -> Response:
        return _reply(world_size=control.world_size)

    @router.get("/weight_info")
    async def weight_info() -> Response:
        return _reply(weight_version=control.weight_version)

    @router.post("/init_weight_transfer_engine")
    async def init_weight_transfer_engine(request: Request) -> Response:
        await control.connect((await _read(request, Init)).init_info)
        return _reply(message="connected to the trainer")

    @router.post("/start_weight_update")
    async def start_weight_update() -> Response:
        await control.start()
        return _reply(message="the update is open")

    @router.post("/update_weights")
    async def update_weights(request: Request) -> Response:
        await control.add((await _read(request, Update)).update_info)
        return _reply(message="received; the weights change at /finish_weight_update")

    @router.post("/finish_weight_update")
    async def finish_weight_update(request: Request) -> Response:
        version = (await _read(request, Finish)).weight_version
        return while_connected(lambda: control.finish(version))

    @router.post("/update_weights_from_disk")
    async def update_weights_from_disk(request: Request) -> Response:
        body = await _read(request, FromDisk)
        return while_connected(
            lambda: control.update_weights_from_disk(body.model_path, body.weight_version)
        )

    return router
