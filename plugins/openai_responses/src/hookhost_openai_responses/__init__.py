"""`/v1/responses`: the chat route's abilities, in the shapes of OpenAI's Responses API."""

from typing import TYPE_CHECKING

from hookspecs import ApiContext, Plugin, hookimpl

if TYPE_CHECKING:
    from fastapi import APIRouter


class OpenAIResponses(Plugin):
    """Serve OpenAI's Responses API at /v1/responses."""

    requires_api = (1, 1)

    @hookimpl
    def host_routes(self, api: ApiContext) -> "APIRouter":
        from hookhost_openai_responses.routes import response_routes

        return response_routes(api)
