"""Decodes the messages that reach the engine, and rejects those that would break the core."""

import logging
from collections.abc import Container
from contextlib import suppress

import msgspec

from host.runtime import messages
from host.runtime.validate import Validator

logger = logging.getLogger(__name__)

LONGEST_REASON = 200


class Envelope(msgspec.Struct, array_like=True):
    """How a message begins, whatever follows."""

    kind: str
    ticket: int


class FrameReader:
    """A failure here is a bug, since the API process validates first. It fails only one request."""

    def __init__(self, tickets: Container[int], ready: messages.Ready) -> None:
        self._tickets = tickets  # Those in use.
        self._validator = Validator.of(ready)
        self._decode = msgspec.msgpack.Decoder(messages.ToEngine).decode
        self._dropped = 0

    def read(self, frame: bytes) -> messages.ToEngine | messages.Refusal | None:
        """The message, or else a refusal for whoever may be waiting for its answer."""
        try:
            return self._checked(self._decode(frame))
        except messages.MALFORMED as error:
            return self._drop(frame, str(error)[:LONGEST_REASON])

    def _checked(self, message: messages.ToEngine) -> messages.ToEngine:
        match message:
            case messages.Add(ticket) if ticket in self._tickets:
                raise ValueError(f"ticket {ticket} is in use")
            case messages.Add(ticket, request):
                return messages.Add(ticket, self._validator.validate(request))
            case messages.CallWorkers(_, order) if not order.timeout >= 0:  # NaN too.
                raise ValueError(f"the timeout is {order.timeout}")
        return message

    def _drop(self, frame: bytes, reason: str) -> messages.Refusal | None:
        self._dropped += 1
        # Exponential back-off, so that a flood cannot fill the log.
        if self._dropped.bit_count() == 1:
            logger.warning("The engine dropped a message, %d so far: %r", self._dropped, reason)
        with suppress(*messages.MALFORMED):
            ticket = msgspec.msgpack.decode(frame, type=Envelope).ticket
            if ticket not in self._tickets:
                return messages.Refusal(ticket, f"the engine cannot take this: {reason}", None, 500)
        return None
