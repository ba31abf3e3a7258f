"""Rules that change the logits before a token is sampled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from hookspecs.generate import GenerateRequest

if TYPE_CHECKING:
    from torch import Tensor


class LogitsProcessor(Protocol):
    """Called on the engine's thread. An exception ends only that request, and names the plugin.

    A streamed reply has its status 200 by then, so refuse bad fields in `host_wrap_generate`.
    """

    def wants(self, request: GenerateRequest) -> bool:
        """Once, on arrival. Other requests keep their bits and their speed.

        A client's own fields are in `request.extensions`.
        """

    def apply(self, request: GenerateRequest, tokens: Sequence[int], row: Tensor) -> None:
        """Change `row`, the float32 logits of the token that follows `tokens`, in place.

        `tokens` are the prompt and the reply so far, and `row` is on the worker's device. It comes
        after bias and penalties, and before `min_tokens`, the constraint's mask and temperature.
        Reported logprobs stay the model's own. Use -inf to ban a token, and leave at least one.

        The result must depend on the arguments alone, since a position may be computed twice.
        """
