"""Bounds how much of the engine's queue one call, and all calls together, may take."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import asdict

from hookspecs import Config, GenerateRequest, RequestError
from host.common.validation import to_plain

MAX_SETTINGS_BYTES, MAX_COPIES = 2**22, 16
MAX_MEDIA_BYTES = 2**30
MAX_WAITING_BODIES = 16
"""Large bodies that may wait for their thread, if each has the largest size."""


class QueueLimit:
    """Limits the open requests, each choice counting as one. Beyond the limit, it returns 429."""

    def __init__(self, config: Config) -> None:
        self._all = self._free = config.max_num_seqs + config.max_queued_requests
        self._most_bytes = MAX_WAITING_BODIES * config.max_body_mb * 2**20
        self._waiting_bytes = 0

    @contextmanager
    def take_bytes(self, size: int) -> Iterator[None]:
        if size and self._waiting_bytes > self._most_bytes:
            raise RequestError("too many large requests are waiting to be read", status=429)
        self._waiting_bytes += size
        try:
            yield
        finally:
            self._waiting_bytes -= size

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        limit = f"{self._all} at once, by --max-num-seqs and --max-queued-requests"
        if count > self._all:
            raise RequestError(f"this asks for {count} choices, and the server takes {limit}", "n")
        if count > self._free:
            raise RequestError(f"the queue is full: the server takes {limit}", status=429)
        self._free -= count
        try:
            yield
        finally:
            self._free += count


def require_small_settings(request: GenerateRequest, choices: int) -> None:
    """Each choice takes its own copy of all but the prompt to the engine."""
    if choices > 1 and choices * sum(len(one.data) for one in request.media) > MAX_MEDIA_BYTES:
        raise RequestError(f"the images are too large for {choices} choices; ask for fewer", "n")
    settings = [*request.extensions.items(), *asdict(request.sampling).items()]
    settings.append(("cache_salt", request.cache_salt))
    sizes = [(len(msgspec.json.encode(to_plain(one))), one[0]) for one in settings]
    size = sum(length for length, _ in sizes)
    limit = MAX_SETTINGS_BYTES * MAX_COPIES // max(choices, MAX_COPIES)
    if size > limit:
        problem = f"the fields apart from the prompt take {size} bytes"
        raise RequestError(
            f"{problem}, and the limit for {choices} choice(s) is {limit}", max(sizes)[1][:80]
        )
