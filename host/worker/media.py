"""Encodes the media in a pass's chunks, and lays out what the network needs of them."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from prometheus_client import Counter

from hookspecs import MediaEncoder, RequestError
from host.ops.device import upload
from host.worker.inputs import int32
from host.worker.logits import failing_request
from host.worker.orders import MediaInputs, Pass
from host.worker.step import Chunk, Placed

CACHE_BYTES = 256 * 2**20


class Embeddings:
    """A plugin's encoder, behind a cache that drops what was used least recently."""

    def __init__(self, plugin: str, encoder: MediaEncoder, encoded: Counter) -> None:
        self._plugin, self._encoder = plugin, encoder
        self._cache: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._encoded = encoded

    def forget(self) -> None:
        self._cache.clear()

    def add_to(self, work: Pass, chunks: Sequence[Chunk]) -> tuple[Pass, dict[int, RequestError]]:
        """The pass with its media, and by a chunk's index, why one could not be encoded."""
        token_ids, ahead = list(work.token_ids), [0] * sum(count for _, count in work.spans)
        rows: list[int] = []
        embeddings, failures, first = [], {}, 0
        for index, chunk in enumerate(chunks):
            for one in chunk.media:
                start, end = max(one.start, chunk.start), min(one.end, chunk.end)
                if start >= end:
                    continue
                try:
                    embeddings.append(self._of(one)[start - one.start : end - one.start])
                except RequestError as error:
                    failures[index] = error
                    break
                rows += (own := range(first + start - chunk.start, first + end - chunk.start))
                for row in own:
                    ahead[row] = 0 if one.item.causal else own[-1] - row
                    if one.item.stand_in is not None:
                        token_ids[row] = one.item.stand_in
            first += chunk.end - chunk.start
        gridded = any(one.item.columns for chunk in chunks for one in chunk.media)
        if not (rows or gridded):
            return work, failures
        axes = np.concatenate([*map(_axes, chunks)]).tolist() if gridded else ()
        values = b"".join(part.tobytes() for part in embeddings)
        media = MediaInputs(rows, values, ahead if any(ahead) else (), axes)
        return replace(work, token_ids=token_ids, media=media), failures

    def _of(self, one: Placed) -> np.ndarray:
        cache = self._cache
        if one.digest not in cache:
            with failing_request(self._plugin, "its media encoder"):
                rows = self._encoder.encode(one.item.data)
                if rows.ndim != 2 or len(rows) != one.item.length or rows.dtype != torch.float32:
                    raise TypeError(f"encode must return {one.item.length} rows of float32")
            self._encoded.inc()
            held = rows.nbytes + sum(kept.nbytes for kept in cache.values())
            while cache and held > CACHE_BYTES:
                held -= cache.popitem(last=False)[1].nbytes
            cache[one.digest] = rows.cpu().numpy().copy()
        cache.move_to_end(one.digest)
        return cache[one.digest]


def _axes(chunk: Chunk) -> np.ndarray:
    """A grid takes as many positions as its longer side has, and the text goes on from there."""
    at = np.arange(chunk.start, chunk.end)
    axes = np.stack([at] * 3, axis=1)
    for one in chunk.media:
        if columns := one.item.columns:
            inside = (one.start <= at) & (at < one.end)
            number = at[inside] - one.start
            offsets = np.stack([0 * number, *np.divmod(number, columns)], axis=1)
            axes[inside] += offsets - number[:, None]
            axes[at >= one.end] -= one.item.length - max(one.item.length // columns, columns)
    return axes


def batch_fields(media: MediaInputs, device: torch.device) -> dict[str, Any]:
    """For each of a pass's `PagedBatch`es."""
    given = {"ahead": media.ahead, "axes": media.axes}
    fields: dict[str, Any] = {n: upload(int32(one), device) for n, one in given.items() if one}
    if media.rows:
        values = torch.frombuffer(bytearray(media.embeddings), dtype=torch.float32)
        both = int32(media.rows), values.view(len(media.rows), -1)
        fields["media"] = tuple(upload(one, device) for one in both)
    return fields
