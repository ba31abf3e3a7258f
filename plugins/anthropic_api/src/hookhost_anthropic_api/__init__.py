"""A hookhost plugin that serves Anthropic's Messages API."""

from typing import TYPE_CHECKING

from hookspecs import ApiContext, Plugin, hookimpl

if TYPE_CHECKING:
    from fastapi import APIRouter


class AnthropicApi(Plugin):
    """Serve Anthropic's Messages API at /v1/messages."""

    requires_api = (1, 1)

    @hookimpl
    def host_routes(self, api: ApiContext) -> "APIRouter":
        from hookhost_anthropic_api.routes import message_routes

        return message_routes(api)
