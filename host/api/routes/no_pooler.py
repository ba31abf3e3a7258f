"""Answers the clients that ask a server without a pooler for embeddings or scores."""

from typing import NoReturn

from fastapi import APIRouter

from hookspecs import RequestError
from host.plugins.claims import advise_pooler

PATHS = "/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"


def no_pooler_routes() -> APIRouter:
    """They go after the plugins' routes, which hide them."""

    def refuse() -> NoReturn:
        raise RequestError(
            f"this server gives no embeddings or scores; {advise_pooler()}", None, 404
        )

    router = APIRouter(include_in_schema=False)
    for path in PATHS:
        router.add_api_route(path, refuse, methods=["POST"], response_model=None)
    return router
