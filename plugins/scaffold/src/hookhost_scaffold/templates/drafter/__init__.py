"""A hookhost plugin that drafts what followed the reply's last tokens earlier on."""

from collections.abc import Sequence
from typing import Annotated

from hookspecs import Count, Drafter, Options, Plugin, RequestView, hookimpl, option

NGRAM = 2
LOOK_BACK = 2048


class LookupOptions(Options, frozen=True):
    my_plugin_tokens: Annotated[Count, option("The most tokens to draft in a step.")] = 4


class PromptLookup(Plugin):
    """Draft what followed the reply's last two tokens, where they came before."""

    requires_api = (1, 1)
    Options = LookupOptions
    options: LookupOptions

    @hookimpl
    def host_drafter(self) -> Drafter:
        return self

    def propose(self, requests: Sequence[RequestView], limits: Sequence[int]) -> list[list[int]]:
        """A wrong guess only costs time: the host verifies each, and the output never changes."""
        return [
            _look_up(list(view.token_ids[-LOOK_BACK:]), min(limit, self.options.my_plugin_tokens))
            for view, limit in zip(requests, limits, strict=True)
        ]


def _look_up(tokens: list[int], count: int) -> list[int]:
    ending = tokens[-NGRAM:]
    for end in reversed(range(NGRAM, len(tokens))):
        if tokens[end - NGRAM : end] == ending:
            return tokens[end : end + count]
    return []
