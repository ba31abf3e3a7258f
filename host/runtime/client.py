"""The built-in engine as the API process sees it: async streams and calls over one socket."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Set
from contextlib import closing
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from msgspec.structs import replace

from hookspecs import (
    ConfigError,
    EngineError,
    GenerateOutput,
    GenerateRequest,
    RequestError,
    StructuredOutputs,
)
from host.common.validation import require_variant, simplify
from host.engine.structured.grammar import to_lark
from host.engine.structured.vocabulary import Vocabulary
from host.plugins.manager import Services
from host.runtime import messages
from host.runtime.handle import EngineHandle, Inbox
from host.runtime.heartbeat import Heartbeat
from host.runtime.ranks import RankProcesses

logger = logging.getLogger(__name__)

READY_TICKET = 0
MAX_BACKLOG = 64
"""Outputs of a request that may wait unread before the engine parks it."""

SCRAPE_SECONDS = 5
"""Shorter than a scraper's timeout, so that the scraper gets the error."""


class EngineClient(EngineHandle):
    def __init__(self, process: RankProcesses) -> None:
        super().__init__()
        self._calls: dict[str, dict[int, Inbox]] = {}
        self._parked_calls: set[str] = set()
        self._stuck = False
        self._process = process
        self._encode = msgspec.msgpack.Encoder(enc_hook=simplify).encode
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.PAIR)
        self._socket.set_hwm(0)  # Sending never blocks, so an abort can be sent from `finally`.
        self._socket.connect(f"ipc://{process.runtime_dir / messages.ENGINE_SOCKET}")
        self._reader = self._loop.create_task(self._read())
        process.ended.add_done_callback(lambda end: self.fail(end.result() or "it was told to"))

    async def ready(self, services: Services) -> messages.Ready:
        self._heartbeat = Heartbeat(services.runtime_dir, services.config.tensor_parallel_size)
        self._patience = services.config.health_timeout
        try:
            with self._inbox() as (_, inbox):
                ready: messages.Ready = await inbox.receive()
        except EngineError:
            raise ConfigError(self.failure) from None
        return ready

    async def use_vocabulary(self, vocabulary: Vocabulary, unknown_ids: Set[int]) -> None:
        await self.ask(lambda ticket: messages.UseVocabulary(ticket, vocabulary, [*unknown_ids]))

    async def generate(
        self, request: GenerateRequest, accepted: Callable[[], None]
    ) -> AsyncGenerator[GenerateOutput]:
        # The engine checks it too, but its refusal would come after a stream has begun.
        require_variant(request.variant, self.variants)
        if constraint := request.sampling.structured_outputs:
            in_lark = StructuredOutputs(grammar=await asyncio.to_thread(to_lark, constraint))
            request = replace(
                request, sampling=replace(request.sampling, structured_outputs=in_lark)
            )
        with self._inbox() as (ticket, inbox):
            self._send(messages.Add(ticket, request))
            inbox.call_id, finished = request.call_id, False
            siblings = self._calls.setdefault(inbox.call_id, {})
            siblings[ticket] = inbox
            try:
                if constraint:
                    await inbox.receive()
                    if inbox.parked:  # The engine parks only what has compiled.
                        self._send(messages.Park(ticket))
                accepted()
                while not finished:
                    inbox.overfull &= not inbox.empty()
                    self._update_parking(ticket, inbox)
                    output: GenerateOutput = await inbox.receive()
                    finished = output.finish_reason is not None
                    yield output
            finally:
                del siblings[ticket]
                if not siblings:
                    del self._calls[inbox.call_id]
                if not finished and not self.failure:
                    self._send(messages.Abort(ticket))

    def park_call(self, call_id: str, parked: bool) -> None:
        (self._parked_calls.add if parked else self._parked_calls.discard)(call_id)
        for ticket, inbox in self._calls.get(call_id, {}).items():
            self._update_parking(ticket, inbox)

    async def ask(self, question: Callable[[int], messages.ToEngine]) -> Any:
        with self._inbox() as (ticket, inbox):
            self._send(question(ticket))
            try:
                return await inbox.receive()
            except asyncio.CancelledError:
                if not self.failure:
                    self._send(messages.Abort(ticket))
                raise

    async def metrics(self) -> bytes:
        self.require_alive()
        path = self._process.runtime_dir / messages.METRICS_SOCKET
        try:
            async with asyncio.timeout(min(SCRAPE_SECONDS, self._patience)):
                reader, writer = await asyncio.open_unix_connection(str(path))
                with closing(writer):
                    return await reader.read()
        except OSError:  # A timeout is one too.
            raise EngineError("the engine does not answer for its metrics") from None

    def require_healthy(self) -> None:
        self.require_alive()
        for rank, silence in enumerate(self._heartbeat.silences()):
            if silence > self._patience:
                problem = (
                    f"{f'rank {rank}' if rank else 'the engine'} has made no progress for "
                    f"{silence:.0f} s; if one operation can take so long, raise --health-timeout"
                )
                if not self._stuck:
                    logger.error("/health fails: %s", problem)
                self._stuck = True
                raise EngineError(problem)
        if self._stuck:
            logger.info("/health passes again")
        self._stuck = False

    def close(self) -> None:
        super().close()
        self._reader.cancel()
        self._context.destroy(linger=0)

    def _send(self, message: messages.ToEngine) -> None:
        try:
            self._socket.send(self._encode(message))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise RequestError(f"a value cannot be sent to the engine: {error}") from None

    def _update_parking(self, ticket: int, inbox: Inbox) -> None:
        parks = inbox.overfull or inbox.call_id in self._parked_calls
        if parks != inbox.parked and not self.failure:
            inbox.parked = parks
            self._send(messages.Park(ticket) if parks else messages.Unpark(ticket))

    def _deliver(self, ticket: int, item: object) -> None:
        if inbox := self._inboxes.get(ticket):  # An aborted request's last outputs have none.
            inbox.put_nowait(item)
            if inbox.qsize() > MAX_BACKLOG and not inbox.awaited:
                inbox.overfull = True
                self._update_parking(ticket, inbox)

    async def _read(self) -> None:
        decode = msgspec.msgpack.Decoder(messages.FromEngine).decode
        while True:
            try:
                message = decode(await self._socket.recv())
            except messages.MALFORMED as error:  # To go on would drop tokens from some reply.
                return self._fail(f"it sent a malformed message: {error!s:.200}")
            match message:
                case messages.Outputs(outputs):
                    for ticket, output in outputs.items():
                        self._deliver(ticket, output)
                case messages.Reply(ticket, value):
                    self._deliver(ticket, value)
                case messages.Refusal(ticket, text, field, status):
                    self._deliver(ticket, RequestError(text, field, status))
                case messages.Variants(names):
                    self.variants = names
                case messages.Ready():
                    self._deliver(READY_TICKET, message)
