import asyncio
from typing import Any

import pytest

from hookspecs import RequestError
from hookspecs.testing import call_hook, load_plugin
from hookspecs.testing.suites import MiddlewareSuite


class TestConformance(MiddlewareSuite):
    plugin = "my_plugin"


def test_a_second_open_request_is_refused() -> None:
    async def app(scope: dict[str, Any], *_: object) -> None:
        await limited(scope, None, None)

    limited = call_hook(load_plugin("my_plugin", my_plugin_limit=1), "host_middleware", app=app)
    with pytest.raises(RequestError, match="may have 1 open"):
        asyncio.run(limited({"path": "/v1/models", "client": ("a", 1)}, None, None))
