"""What a plugin's engine, which cannot be held back, may add to a reply that goes unread."""

import asyncio

import pytest

from hookspecs import GenerateOutput, RequestError
from host.runtime import plugin_backend
from support import request


class Eager:
    async def generate(self, request):
        for _ in range(99):
            yield GenerateOutput(token_ids=[5])
        yield GenerateOutput(token_ids=[5], finish_reason="length")


def test_only_a_call_whose_client_is_behind_has_a_limit(monkeypatch, tmp_path):
    async def count(call):
        engine = plugin_backend.PluginBackend("eager", Eager(), tmp_path)
        engine.park_call("behind", True)
        return len([one async for one in engine.generate(request([1], call_id=call), lambda: None)])

    monkeypatch.setattr(plugin_backend, "UNREAD_ALLOWANCE", 100)
    assert asyncio.run(count("another")) == 100
    with pytest.raises(RequestError, match="read too slowly"):
        asyncio.run(count("behind"))
