"""Assembles the host's routes and the plugins'."""

import re

from fastapi import APIRouter, FastAPI
from fastapi.routing import iter_route_contexts

from hookspecs import ConfigError
from host.api.admin import admin_routes
from host.api.auth import RequireKey
from host.api.chat import chat_routes
from host.api.completions import completion_routes
from host.api.errors import handle_errors
from host.api.frontend import Frontend
from host.api.info import info_routes
from host.api.refusals import ReportRefusals
from host.api.sessions import session_routes


def build_app(frontend: Frontend) -> FastAPI:
    app = FastAPI(title="hookhost", openapi_url=None)
    handle_errors(app)
    if frontend.config.api_key:
        app.add_middleware(RequireKey, key=frontend.config.api_key)

    own = [completion_routes, chat_routes, session_routes, info_routes]
    if frontend.config.admin:
        own.append(admin_routes)
    routers = [("the host", routes(frontend)) for routes in own]
    for name, api in frontend.contexts.items():
        router = frontend.plugins.call(name, "host_routes", api=api)
        if isinstance(router, APIRouter):
            routers.append((f"plugin {name}", router))
        elif router is not None:
            raise ConfigError(f"plugin {name}: host_routes must return a fastapi.APIRouter")

    owners: dict[tuple[str, str], str] = {}
    for owner, router in routers:
        for route in iter_route_contexts(router.routes):
            pattern = re.sub(r"\{.*?\}", "{}", route.path or "")
            for method in route.methods or ["ANY"]:
                if (first := owners.setdefault((method, pattern), owner)) != owner:
                    raise ConfigError(f"{first} and {owner} both claim {method} {route.path}")
        app.include_router(router)
    if listeners := [one for api in frontend.contexts.values() for one in api.refusal_listeners]:
        app.add_middleware(ReportRefusals, listeners=listeners)
    return app
