"""Which tokens are green after each token, and whether a text has too many of them for chance."""

import hashlib
import math
import os
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

THRESHOLD = 4.0
"""Of the z-score. By the normal approximation, 3 in 100,000 unmarked texts reach it."""
LEAST_PAIRS = 16
"""In shorter texts, that approximation is too poor to call any watermarked."""


class GreenList:
    def __init__(self, key: str, share: float) -> None:
        digest = hashlib.sha256(os.fsencode(key)).digest()
        self._key = np.uint64(int.from_bytes(digest[:8]))
        self._share = share

    def after(self, previous: int, vocab_size: int) -> NDArray[np.bool_]:
        return self._are_green(np.uint64(previous), np.arange(vocab_size, dtype=np.uint64))

    def detect(self, tokens: Sequence[int]) -> dict[str, bool | int | float]:
        """A repeated pair counts once: its colour is no new evidence."""
        pairs = np.array([*{*pairwise(tokens)}], np.uint64).reshape(-1, 2)
        scored, green = len(pairs), int(self._are_green(pairs[:, 0], pairs[:, 1]).sum())
        deviation = math.sqrt(scored * self._share * (1 - self._share))
        z_score = (green - scored * self._share) / deviation if scored else 0.0
        return {
            "watermarked": scored >= LEAST_PAIRS and z_score >= THRESHOLD,
            "z_score": z_score,
            "scored_tokens": scored,
            "green_tokens": green,
        }

    def _are_green(
        self, previous: np.uint64 | NDArray[np.uint64], tokens: NDArray[np.uint64]
    ) -> NDArray[np.bool_]:
        """A keyed hash of each pair, by SplitMix64's finalizer."""
        mixed = (previous << np.uint64(32) | tokens) ^ self._key
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
        return mixed < np.uint64(int(self._share * 2**64))
