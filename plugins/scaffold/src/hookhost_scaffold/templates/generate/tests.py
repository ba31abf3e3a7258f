import asyncio
from collections.abc import AsyncIterator

import pytest

from hookspecs import GenerateOutput, GenerateRequest
from hookspecs.testing import FakeApi, call_hook, load_plugin, make_request
from hookspecs.testing.suites import GenerateSuite


class TestConformance(GenerateSuite):
    plugin = "my_plugin"


async def engine(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
    length = request.sampling.max_tokens or 1000
    yield GenerateOutput(token_ids=[7] * length, finish_reason="length")


@pytest.mark.parametrize(("asked", "given"), [(3, 3), (50, 5), (None, 5)])
def test_only_a_long_reply_is_cut(asked: int | None, given: int) -> None:
    api, plugin = FakeApi(), load_plugin("my_plugin", my_plugin_cap=5)
    generate = call_hook(plugin, "host_wrap_generate", api=api, generate=engine)

    async def read() -> list[GenerateOutput]:
        return [output async for output in generate(make_request([5], max_tokens=asked))]

    [output] = asyncio.run(read())
    assert len(output.token_ids) == given
    assert api.metrics.value("my_plugin_cut_replies_total") == (asked != given)
