"""An event loop on its own thread, for blocking callers that may run one too, as in a notebook."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import Any, TypeVar

T = TypeVar("T")


def start_loop(teardown: ExitStack) -> asyncio.AbstractEventLoop:
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()

    def run() -> None:
        with runner:  # Closing it cancels the tasks that are left, and waits for them.
            loop.run_forever()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    teardown.callback(thread.join)
    teardown.callback(loop.call_soon_threadsafe, loop.stop)
    return loop


def wait_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, this aborts the requests.
