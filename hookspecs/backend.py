"""Another engine, in place of the built-in one."""

from collections.abc import AsyncIterator
from typing import Protocol

from msgspec import Struct

from hookspecs.context import Context
from hookspecs.generate import GenerateOutput, GenerateRequest


class BackendInfo(Struct, frozen=True, kw_only=True):
    name: str
    """For the start-up line and `/server_info`."""
    vocab_size: int | None = None
    max_model_len: int | None = None
    """None takes `--max-model-len`, and for either of the two, what config.json says."""


class Backend(Protocol):
    """It lives in the API process, on its event loop. The host tokenizes and detokenizes."""

    async def start(self, context: Context) -> BackendInfo:
        """Start the engine. Stop it through `context.defer`, and report its death with `fail`."""

    def generate(self, request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
        """A `Generate`. The request has been checked, and has a `max_tokens`.

        Its `stop_token_ids` include the model's end tokens, unless `ignore_eos` is set. The host
        applies stop strings, by closing the stream. Raise `RequestError` for what the engine cannot
        honour, such as `structured_outputs`. The host itself refuses a request with a `variant`.
        """
