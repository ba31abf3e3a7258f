"""A hookhost plugin that generates several tokens a step, with the very same output."""

from typing import Annotated, Literal

from msgspec import Meta

from hookhost_speculate.drafter import MOST_TOKENS, SuffixDrafter
from hookspecs import Drafter, EngineContext, Options, Plugin, hookimpl, option


class SpeculateOptions(Options, frozen=True):
    num_speculative_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_TOKENS)] | Literal["auto"],
        option("Tokens to draft for a request in a step. auto drafts only as many as pay."),
    ] = "auto"


class Speculate(Plugin):
    """Generate several tokens a step where a reply repeats its prompt, with the same output."""

    requires_api = (1, 1)
    Options = SpeculateOptions
    options: SpeculateOptions

    @hookimpl
    def host_drafter(self, engine: EngineContext) -> Drafter:
        asked = self.options.num_speculative_tokens
        drafter = SuffixDrafter(None if asked == "auto" else asked)
        engine.on_step(drafter.costs.learn)
        return drafter
