"""The routes that create, read and delete a response."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from hookhost_openai_responses.body import Input, PassedOn, ResponseBody, split_body
from hookhost_openai_responses.items import SearchResultItem, ToolsItem, tools_in
from hookhost_openai_responses.reply import ResponseWriter
from hookhost_openai_responses.schemas import ResponseObject, StreamEvent
from hookhost_openai_responses.store import Store
from hookhost_openai_responses.tools import Toolbox
from hookspecs import ApiContext, RequestError
from hookspecs.validation import openapi_body, openapi_reply

LARGE_BODY = 2**18


def response_routes(api: ApiContext) -> APIRouter:
    router = APIRouter()
    large_bodies = asyncio.Lock()  # They take turns, and leave the other threads to small ones.
    store = Store(api.config.response_store_mb)
    model = api.config.served_model_name or api.config.model

    def prepare(given: dict[str, Any]) -> Response:
        body, rest = split_body(given)
        earlier = body.previous_response_id
        items = [*(store.items(earlier) if earlier else ()), *body.items(store.item_reader())]
        toolbox = Toolbox(body.tools, tools_in(items, ToolsItem), tools_in(items, SearchResultItem))
        body.log_hints()
        outputs = api.chat(
            body.messages(items, toolbox),
            toolbox.chat_tools(),
            fields=body.chat_fields(rest, toolbox),
            id_prefix="resp_",
            clamp=True,
        )
        writer = ResponseWriter(body, rest, rest.get("model") or model, items, toolbox, store)
        chunks = writer.events(outputs) if body.stream else writer.whole(outputs)
        return api.reply(
            chunks, stream=body.stream, summary=writer.summary, keep_alive=writer.keep_alive
        )

    schema = openapi_body(PassedOn, ResponseBody, Input) | openapi_reply(
        ResponseObject, StreamEvent
    )

    @router.post("/v1/responses", openapi_extra=schema)
    async def create_response(request: Request) -> Response:
        given = await api.read_body(request)
        if len(await request.body()) < LARGE_BODY:
            return await asyncio.to_thread(prepare, given)
        async with large_bodies:
            return await asyncio.to_thread(prepare, given)

    @router.get("/v1/responses/{response_id}", openapi_extra=openapi_reply(ResponseObject))
    async def get_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise RequestError("a stored response cannot be streamed again", "stream")
        return Response(store.response(response_id), media_type="application/json")

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        store.delete(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    return router
