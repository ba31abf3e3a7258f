"""Assembles the host's routes and the plugins'."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import iter_route_contexts
from starlette.types import ASGIApp, Receive, Scope, Send

from hookspecs import Config, ConfigError, Metrics
from host.api.context import ServerContext
from host.api.errors import ERROR_SHAPES, MEANT, handle_errors
from host.api.middleware.auth import RequireKey
from host.api.middleware.body_limit import LimitBody
from host.api.middleware.plugins import PluginMiddleware
from host.api.middleware.refusals import ReportRefusals
from host.api.middleware.trace import TraceRequests
from host.api.routes.admin import admin_routes
from host.api.routes.chat import chat_routes
from host.api.routes.completions import completion_routes
from host.api.routes.info import info_routes
from host.api.routes.no_pooler import no_pooler_routes
from host.api.routes.sessions import session_routes
from host.api.routes.tokens import token_routes
from host.frontend.context import ErrorShape, Listener, start_plugins
from host.frontend.frontend import Frontend
from host.plugins.errors import blame, blame_request


class App(FastAPI):
    def __init__(self, config: Config, metrics: Metrics) -> None:
        super().__init__(
            title="hookhost", version=version("hookhost"), docs_url=None, redoc_url=None
        )
        self.error_shapes: list[tuple[str, str, ErrorShape]] = []
        self._metrics = metrics
        self._origins = [origin.rstrip("/") for origin in config.allowed_origins]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[ERROR_SHAPES] = self.error_shapes
        await super().__call__(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """Adds middleware outside the 500 handler, so that a 500 gets its headers too."""
        stack = super().build_middleware_stack()
        if self._origins:
            shown = ["X-Request-ID", "Retry-After"]
            stack = CORSMiddleware(stack, self._origins, ["*"], ["*"], expose_headers=shown)
        return TraceRequests(stack, self._metrics)


def build_app(frontend: Frontend) -> FastAPI:
    app = App(frontend.config, frontend.metrics)
    contexts = start_plugins(frontend, ServerContext)
    handle_errors(app)
    _add_routes(app, frontend, contexts)
    _add_middleware(app, frontend, contexts)
    app.error_shapes = [
        (name, *one) for name, api in contexts.items() for one in api.error_shapes.items()
    ]
    return app


def _add_middleware(app: App, frontend: Frontend, contexts: Mapping[str, ServerContext]) -> None:
    """From the innermost to the outermost."""

    def wrap(name: str, inner: ASGIApp) -> object:
        return frontend.plugins.call(name, "host_middleware", api=contexts[name], app=inner)

    for name in reversed(frontend.plugins.having("host_middleware")):
        app.add_middleware(PluginMiddleware, name, partial(wrap, name))
    app.add_middleware(LimitBody, mebibytes=frontend.config.max_body_mb)
    if frontend.config.api_key:
        app.add_middleware(RequireKey, key=frontend.config.api_key)
    listeners: list[tuple[str, Listener]] = []
    app.add_middleware(ReportRefusals, listeners=listeners)
    # Build it now, so that an error in a hook stops the start-up.
    app.middleware_stack = app.build_middleware_stack()
    listeners += [(name, one) for name, api in contexts.items() for one in api.refusal_listeners]


def _add_routes(app: App, frontend: Frontend, contexts: Mapping[str, ServerContext]) -> None:
    makers = completion_routes, chat_routes, token_routes, session_routes, info_routes
    own = [routes(frontend) for routes in makers]
    if frontend.config.admin:
        own.append(admin_routes(frontend))
    routers = [("the host", router) for router in own]
    # The bundled plugins' routes come first, so that no other plugin's wildcard hides them.
    for name in sorted(contexts, key=lambda name: not frontend.plugins.classes[name].bundled):
        router = frontend.plugins.call(name, "host_routes", api=contexts[name])
        if isinstance(router, APIRouter):
            routers.append((f"plugin {name}", _blamed(name, router)))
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
    app.include_router(no_pooler_routes())


def _blamed(name: str, router: APIRouter) -> APIRouter:
    """The same routes, with the plugin's name on their errors."""
    theirs = router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[Any]:
        stack = AsyncExitStack()
        try:
            with blame(name, "its lifespan"):
                state = await stack.enter_async_context(theirs(app))
        except ConfigError as error:
            app.state.failure = error  # uvicorn only logs it.
            raise
        try:
            yield state
        finally:
            with blame(name, "the end of its lifespan"):
                await stack.aclose()

    async def watch() -> AsyncIterator[None]:
        with blame_request(name, "its route", *MEANT):
            yield

    router.lifespan_context = lifespan
    outer = APIRouter(dependencies=[Depends(watch)])
    outer.include_router(router)
    return outer
