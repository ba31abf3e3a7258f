"""Where a request's media lie in its prompt, and where a chunk of that prompt may end."""

import hashlib
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hookspecs import GenerateRequest, RequestError
from host.worker.step import Placed

UNMATCHED = "the prompt's placeholders do not match the request's media"


def find_runs(request: GenerateRequest) -> Iterator[tuple[int, int]]:
    """The start and the end of each item's placeholders."""
    tokens, end = request.prompt_token_ids, 0
    placeholders = {item.placeholder for item in request.media}
    if sum(map(tokens.count, placeholders)) != sum(item.length for item in request.media):
        raise RequestError(UNMATCHED, "prompt")
    for item in request.media:
        start = next(at for at in range(end, len(tokens)) if tokens[at] in placeholders)
        end = start + item.length
        if tokens[start:end].count(item.placeholder) != item.length:
            raise RequestError(UNMATCHED, "prompt")
        yield start, end


def place(request: GenerateRequest) -> list[Placed]:
    placed = []
    for item, (start, end) in zip(request.media, find_runs(request), strict=True):
        hashed = hashlib.sha256(repr(replace(item, data=b"")).encode())
        hashed.update(item.data)
        placed.append(Placed(item, start, end, hashed.digest()))
    return placed


def shortest_chunk(media: Sequence[Placed], start: int) -> int:
    """A cache hit may end within an item that is not causal, since its digest covers all of it."""
    whole = (one for one in media if not one.item.causal)
    return next((one.end - start for one in whole if one.start <= start < one.end), 1)


def fit_chunk(media: Sequence[Placed], start: int, count: int) -> int:
    """How many of `count` tokens a chunk takes. Encoding is slow, so it has at most one item."""
    end = start + count
    reached = [one for one in media if start < one.end and one.start < end]
    if reached and end < reached[0].end and not reached[0].item.causal:
        return max(reached[0].start - start, 0)
    return reached[1].start - start if reached[1:] else count
