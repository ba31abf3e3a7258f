"""Sends a reply, whole or as server-sent events, and cancels it if the client disconnects."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from host.api.errors import error_response, report
from host.api.middleware.trace import trace_of

STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
KEEP_ALIVE = b": keep-alive\n\n"
LINE_BREAKS = {letter.encode(): rb"\u%04x" % ord(letter) for letter in "\x85\u2028\u2029"}
"""JSON may hold these as they are, but some clients, such as httpx, end a line at them."""


class Reply(Response):
    """The 200 is sent only after the first chunk, so that an earlier error gets its own status."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes],
        stream: bool,
        summary: Callable[[], str] = str,
        interval: float = 0,
        keep_alive: Callable[[], bytes] | None = None,
    ) -> None:
        """A stream that has been silent for `interval` seconds sends a keep-alive."""
        self.status_code, self.background = 200, None
        self.init_headers(STREAM_HEADERS if stream else {"content-type": "application/json"})
        self._chunks = chunks
        self._stream = stream
        self._summary = summary
        self._interval = interval
        self._keep_alive = keep_alive or (lambda: KEEP_ALIVE)
        self._turn = asyncio.Lock()
        self._last_sent = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [
            asyncio.create_task(self._send(scope, receive, send)),
            asyncio.create_task(disconnect(receive)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if summary := self._summary():
            trace_of(scope).notes.append(summary)
        for task in done:
            task.result()
        if self.background:
            await self.background()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._chunks) as chunks:
                if self._stream:
                    return await self._send_events(await anext(chunks, b""), scope, send)
                body = b"".join([chunk async for chunk in chunks])
            response = Response(body, self.status_code)
            response.raw_headers += self.raw_headers
        except Exception as error:
            response = error_response(error, scope)
        return await response(scope, receive, send)

    async def _send_events(self, data: bytes | None, scope: Scope, send: Send) -> None:
        head = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **head})
        keeping = asyncio.create_task(self._keep_sending(send))
        try:
            while data is not None:
                await self._write(data, send)
                data = await anext(self._chunks, None)
        except Exception as error:
            report(error, scope)
        finally:
            keeping.cancel()
        await send({"type": "http.response.body"})

    async def _keep_sending(self, send: Send) -> None:
        clock = asyncio.get_running_loop().time
        while self._interval:
            seen = self._last_sent
            await asyncio.sleep(seen + self._interval - clock())
            async with self._turn:
                silent = self._last_sent == seen
            if silent:
                await self._write(self._keep_alive(), send)

    async def _write(self, events: bytes, send: Send) -> None:
        async with self._turn:
            await send(
                {"type": "http.response.body", "body": _on_its_lines(events), "more_body": True}
            )
            self._last_sent = asyncio.get_running_loop().time()


def _on_its_lines(events: bytes) -> bytes:
    for raw, escaped in LINE_BREAKS.items():
        events = events.replace(raw, escaped)
    return events


async def disconnect(receive: Receive) -> None:
    """ASGI also reports a disconnect once the response has ended."""
    while (await receive())["type"] != "http.disconnect":
        pass
