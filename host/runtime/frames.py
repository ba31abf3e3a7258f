"""Reads the frames that reach the engine, and keeps from the core those that would break it."""

import logging
from collections.abc import Container
from contextlib import suppress
from itertools import chain

import msgspec

from hookspecs import GenerateRequest
from host.runtime import messages

logger = logging.getLogger(__name__)

LONGEST_REASON = 200


class Envelope(msgspec.Struct, array_like=True):
    """How a message begins, whatever follows."""

    kind: str
    ticket: int


class FrameReader:
    """Validator gives a client its reasons. What fails here is a bug, and harms only its sender."""

    def __init__(self, tickets: Container[int], ready: messages.Ready) -> None:
        self._tickets = tickets  # Those in use.
        self._vocab_size = ready.vocab_size
        self._max_model_len = ready.config.max_model_len or 0
        self._decode = msgspec.msgpack.Decoder(messages.ToEngine).decode
        self._dropped = 0

    def read(self, frame: bytes) -> messages.ToEngine | messages.Refusal | None:
        """The message, or else a refusal for whoever may be waiting for its answer."""
        try:
            message: messages.ToEngine = self._decode(frame)
            self._check(message)
        except messages.MALFORMED as error:
            return self._drop(frame, str(error)[:LONGEST_REASON])
        return message

    def _check(self, message: messages.ToEngine) -> None:
        match message:
            case messages.Add(ticket) if ticket in self._tickets:
                raise ValueError(f"ticket {ticket} is in use")
            case messages.Add(_, request):
                self._check_request(request)
            case messages.CallWorkers(_, order) if not order.timeout >= 0:  # NaN too.
                raise ValueError(f"the timeout is {order.timeout}")

    def _check_request(self, request: GenerateRequest) -> None:
        prompt, sampling = request.prompt_token_ids, request.sampling
        if not prompt or sampling.max_tokens is None:
            raise ValueError("the request lacks a prompt or max_tokens")
        if len(prompt) + sampling.max_tokens > self._max_model_len:
            raise ValueError("the request exceeds the context")
        if max(chain(prompt, sampling.logit_bias, sampling.stop_token_ids)) >= self._vocab_size:
            raise ValueError("a token is outside the vocabulary")
        if sampling.min_tokens and len({*sampling.stop_token_ids}) == self._vocab_size:
            raise ValueError("min_tokens leaves no token to pick")

    def _drop(self, frame: bytes, reason: str) -> messages.Refusal | None:
        self._dropped += 1
        if self._dropped.bit_count() == 1:  # Ever more rarely, so that a flood cannot fill the log.
            logger.warning("The engine dropped a message, %d so far: %r", self._dropped, reason)
        with suppress(*messages.MALFORMED):
            ticket = msgspec.msgpack.decode(frame, type=Envelope).ticket
            if ticket not in self._tickets:
                return messages.Refusal(ticket, f"the engine cannot take this: {reason}", None, 500)
        return None
