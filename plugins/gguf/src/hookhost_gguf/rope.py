"""Recovers RoPE's parameters from `rope_freqs`, the number that divides each pair's speed."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookhost_gguf.header import Header
from hookspecs import ConfigError

ROPE_FREQS = "rope_freqs.weight"
CONTEXT = 8192
"""Llama 3's original context. Only its ratios to the two frequency factors matter."""
STILL = 1e20
"""A pair with a larger divisor does not turn."""
Floats = NDArray[np.float64]


def restore_rope(header: Header, config: dict[str, Any]) -> None:
    """Complete the config's `rope_parameters`. It reads the file."""
    if not (span := header.tensors.get(ROPE_FREQS)):
        return
    rope, dim = config["rope_parameters"], config["head_dim"]
    if "full_attention" in rope:
        rope = rope["full_attention"]
        dim = header.metadata["gemma4.attention.key_length"]
    pairs = int(dim * rope.get("partial_rotary_factor", 1)) // 2
    found = None
    if (span.type, span.shape, rope["rope_type"]) == ("F32", (pairs,), "default"):
        divisors = np.fromfile(span.file, np.float32, pairs, offset=span.offset).astype(np.float64)
        found = _parameters(divisors, rope["rope_theta"])
    if found is None:
        raise ConfigError(
            f"{header.file}: {ROPE_FREQS} is neither llama3 nor proportional RoPE scaling, "
            "and no other is supported"
        )
    rope |= found


def _parameters(divisors: Floats, theta: float) -> dict[str, Any] | None:
    pairs, turning = len(divisors), int((divisors == 1).sum())
    if turning == pairs:
        return {}
    if not (theta > 1 and (divisors >= 1).all()):
        return None
    if turning and (divisors[turning:] > STILL).all():
        share = turning / pairs
        exact = int(share * pairs) == turning
        share = share if exact else (turning + 0.5) / pairs  # So that it does not round down.
        return {"rope_type": "proportional", "partial_rotary_factor": share}

    factor = float(divisors.max())
    turns = theta ** -(np.arange(pairs) / pairs) * CONTEXT / math.tau
    for low, high in _ramps(turns, (1 / divisors - 1 / factor) / (1 - 1 / factor)):
        kept = ((turns - low) / (high - low)).clip(0, 1)
        if np.allclose(1 / (kept + (1 - kept) / factor), divisors, rtol=1e-5, atol=0):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": CONTEXT,
            }
    return None


def _ramps(turns: Floats, kept: Floats) -> Iterator[tuple[float, float]]:
    """Where `kept` may leave 0 and reach 1: Llama 3's own values, then lines through two pairs."""
    yield 1.0, 4.0
    blended = range(max(int((kept == 1).sum()) - 1, 0), len(kept) - int((kept == 0).sum()) + 1)
    for fast, slow in combinations(blended, 2):
        if kept[fast] > kept[slow]:
            width = float((turns[fast] - turns[slow]) / (kept[fast] - kept[slow]))
            if (low := float(turns[slow] - kept[slow] * width)) > 0:
                yield low, low + width
