"""Names the plugin in errors that end its own threads and tasks, which no hook's caller sees."""

import asyncio
import logging
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from host.plugins.manager import Plugins

logger = logging.getLogger(__name__)


def _owner(plugins: Plugins, error: BaseException | None) -> str | None:
    """The plugin whose package is outermost in the traceback."""
    packages = {one.cls.__module__.partition(".")[0]: n for n, one in plugins.classes.items()}
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    modules = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames)
    return next((packages[module] for module in modules if module in packages), None)


@contextmanager
def naming_plugins(
    plugins: Plugins, loop: asyncio.AbstractEventLoop | None = None
) -> Iterator[None]:
    earlier = threading.excepthook

    def on_thread(failure: threading.ExceptHookArgs) -> None:
        if not (name := _owner(plugins, failure.exc_value)) or failure.exc_type is SystemExit:
            earlier(failure)
            return
        thread = failure.thread.name if failure.thread else ""
        logger.error("Plugin %s failed in its thread %s", name, thread, exc_info=failure.exc_value)

    def on_task(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if name := _owner(plugins, context.get("exception")):
            logger.error("Plugin %s failed in a task", name, exc_info=context["exception"])
        else:
            loop.default_exception_handler(context)

    threading.excepthook = on_thread
    if loop:
        loop.set_exception_handler(on_task)
    try:
        yield
    finally:
        if threading.excepthook is on_thread:
            threading.excepthook = earlier
