"""A hookhost plugin that caps the length of every reply."""

from collections.abc import AsyncIterator
from typing import Annotated

from msgspec.structs import replace

import hookspecs
from hookspecs import (
    ApiContext,
    Count,
    Generate,
    GenerateOutput,
    GenerateRequest,
    Plugin,
    hookimpl,
    option,
)


class ReplyCap(Plugin):
    """Cap the length of every reply."""

    requires_api = (1, 0)

    class Options(hookspecs.Options, frozen=True):
        my_plugin_cap: Annotated[
            Count, option("Most tokens in a reply, whatever is asked.", changes_results=True)
        ] = 256

    options: Options

    @hookimpl
    def host_wrap_generate(self, api: ApiContext, generate: Generate) -> Generate:
        cap = self.options.my_plugin_cap
        cut = api.metrics.counter("my_plugin_cut_replies", "Replies that the cap ended.")

        async def capped(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
            sampling = request.sampling
            wanted = sampling.max_tokens
            if over := wanted is None or wanted > cap:
                least = min(sampling.min_tokens, cap)
                request = replace(
                    request, sampling=replace(sampling, max_tokens=cap, min_tokens=least)
                )
            async for output in generate(request):
                if over and output.finish_reason == "length":
                    cut.inc()
                yield output

        return capped
