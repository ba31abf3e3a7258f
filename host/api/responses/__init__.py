"""`/v1/responses`: the chat route's abilities, in the shapes of OpenAI's Responses API."""

from fastapi import APIRouter, Request, Response

from hookspecs import RequestError
from host.api.errors import json_response
from host.api.fields import BodyReader, Fields
from host.api.openapi import takes
from host.api.responses.body import Input, ResponseBody
from host.api.responses.reply import ResponseReply
from host.api.responses.store import Store
from host.frontend.bodies import new_id
from host.frontend.frontend import Frontend


def response_routes(frontend: Frontend, bodies: BodyReader) -> APIRouter:
    router = APIRouter()
    store = Store(frontend.config.response_store_mb)

    def prepare(fields: Fields) -> ResponseReply:
        body = fields.take(ResponseBody, frontend.defaults.sampling)
        extensions = fields.rest()
        body.refuse_what_has_no_place()
        earlier = body.previous_response_id
        items = [*(store.items(earlier) if earlier else ()), *body.items()]
        with body.naming_fields("input"):
            prompt = body.chat(items).prompt(frontend, body.constraint())
        request = body.to_request(
            frontend,
            new_id("resp_"),
            prompt.token_ids,
            extensions,
            structured_outputs=prompt.constraint,
        )
        return ResponseReply(frontend, body, request, prompt.markup, items, store)

    @router.post("/v1/responses", openapi_extra=takes(ResponseBody, Input))
    async def create_response(request: Request) -> Response:
        return await bodies.read(request, prepare)

    @router.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise RequestError("a stored response cannot be streamed again", "stream")
        return Response(store.response(response_id), media_type="application/json")

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return router
