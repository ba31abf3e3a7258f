"""`/prefill_fairness`."""

import json
from typing import Any

import msgspec
from fastapi import APIRouter, Request

from hookhost_scheduler_compute_share.options import HalfLife, Share
from hookspecs import ApiContext, RequestError

SHARE, HALF_LIFE = "prefill_compute_share", "prefill_compute_half_life"
FIELDS: dict[str, tuple[Any, str]] = {
    SHARE: (Share, 'a number between 0 and 1, "auto" or null'),
    HALF_LIFE: (HalfLife, 'seconds above 0, "smooth", "responsive" or null'),
}


def read_update(data: bytes) -> tuple[Share, HalfLife]:
    try:
        body = json.loads(data)  # Unlike msgspec it reads NaN, which can then be refused by name.
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not JSON: {error}", status=422) from None
    if not isinstance(body, dict):
        raise RequestError("the body is not a JSON object", status=422)
    for name, value in body.items():
        if name not in FIELDS:
            shown = name.encode(errors="replace").decode()
            raise RequestError(
                f"{shown} cannot be changed; {SHARE} and {HALF_LIFE} can", shown, 422
            )
        try:
            body[name] = msgspec.convert(value, FIELDS[name][0])
        except ValueError:
            raise RequestError(f"{name} must be {FIELDS[name][1]}", name, 422) from None
    if body.get(HALF_LIFE) is not None and body.get(SHARE) != "auto":
        raise RequestError(f'{HALF_LIFE} needs {SHARE} to be "auto"', HALF_LIFE, 422)
    return body.get(SHARE), body.get(HALF_LIFE)


def fairness_routes(api: ApiContext) -> APIRouter:
    router = APIRouter()

    @router.get("/prefill_fairness")
    async def status() -> Any:
        return await api.call_engine("status")

    async def update(request: Request) -> Any:
        share, half_life = read_update(await request.body())
        config = await api.call_engine("set_share", share=share, half_life=half_life)
        return {"applied": True, "config": config}

    if api.config.admin:
        router.post("/prefill_fairness")(update)
    return router
