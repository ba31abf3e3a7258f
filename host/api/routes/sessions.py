"""Sessions over HTTP: their headers, and `DELETE /v1/sessions/{id}`."""

from collections.abc import Mapping
from contextlib import suppress

from fastapi import APIRouter, Response
from starlette.convertors import PathConvertor, register_url_convertor

from hookspecs.generate import MAX_SESSION_ID
from host.api.errors import json_response
from host.frontend.frontend import Frontend


class AnyText(PathConvertor):
    regex = r"[\s\S]+"


register_url_convertor("any_text", AnyText())


def session_fields(headers: Mapping[str, str], body: Mapping[str, object]) -> dict[str, object]:
    """What the headers and `prompt_cache_key` add to a body. An empty id counts as none."""
    fields: dict[str, object] = {}
    sent = headers.get("x-session-id") or headers.get("x-dynamo-session-id")
    unnamed, key = body.get("session_id") in (None, ""), body.get("prompt_cache_key")
    if unnamed and sent:
        fields["session_id"] = sent
        with suppress(UnicodeError):  # Starlette reads headers as Latin-1, and most are UTF-8.
            fields["session_id"] = sent.encode("latin-1").decode()
    elif unnamed and isinstance(key, str):
        fields["session_id"] = key[:MAX_SESSION_ID]
    if headers.get("x-dynamo-session-final", "").lower() in ("true", "1"):
        fields["session_final"] = True
    return fields


def session_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.delete("/v1/sessions/{session_id:any_text}")
    async def end_session(session_id: str) -> Response:
        found = await frontend.engine.call("end_session", session_id=session_id)
        return json_response({"id": session_id, "object": "session", "deleted": found})

    return router
