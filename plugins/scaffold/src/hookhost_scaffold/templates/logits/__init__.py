"""A hookhost plugin that keeps a reply from repeating any n-gram."""

from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from hookspecs import (
    Generate,
    GenerateOutput,
    GenerateRequest,
    LogitsProcessor,
    Plugin,
    RequestError,
    hookimpl,
)

if TYPE_CHECKING:
    from torch import Tensor

FIELD = "my_plugin_ngram"


class NoRepeat(Plugin):
    """Keep a reply from repeating an n-gram, if its request sets my_plugin_ngram to n."""

    requires_api = (1, 1)

    @hookimpl
    def host_wrap_generate(self, generate: Generate) -> Generate:
        """It runs in the API process, where a refusal can still be a 400."""

        def checked(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
            size = request.extensions.get(FIELD, 1)
            if type(size) is not int or not 1 <= size <= 64:
                raise RequestError(f"{FIELD} must be a whole number from 1 to 64", FIELD)
            return generate(request)

        return checked

    @hookimpl
    def host_logits_processor(self) -> LogitsProcessor:
        return self

    def wants(self, request: GenerateRequest) -> bool:
        return FIELD in request.extensions

    def apply(self, request: GenerateRequest, tokens: Sequence[int], row: "Tensor") -> None:
        # It keeps no state: everything comes from the arguments.
        reply, before = tokens[len(request.prompt_token_ids) :], request.extensions[FIELD] - 1
        recent = reply[len(reply) - before :]
        seen = [reply[at] for at in range(before, len(reply)) if reply[at - before : at] == recent]
        row[seen] = float("-inf")
