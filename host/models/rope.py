"""Rotary position tables."""

import math
from typing import Annotated, Literal

import numpy as np
import torch
from msgspec import Meta, Struct
from torch import Tensor

from hookspecs import Count
from host.ops.device import CPU

Positive = Annotated[float, Meta(gt=0)]
Scaling = Literal["default", "linear", "llama3", "proportional"]
Share = Annotated[float, Meta(gt=0, le=1)]


class RopeParameters(Struct, frozen=True):
    rope_type: Scaling | None = None
    type: Scaling | None = None  # The older name of rope_type.
    rope_theta: Positive | None = None
    partial_rotary_factor: Share | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192


def rope_table(
    parameters: RopeParameters,
    theta: float,
    head_dim: int,
    positions: int,
    device: torch.device = CPU,
) -> Tensor:
    """[position, head_dim]: the cosines, then the sines."""
    # Angles are rounded to float32, as they were in training.
    speeds = 1 / (parameters.rope_theta or theta) ** (torch.arange(0, head_dim, 2) / head_dim)
    scaling = parameters.rope_type or parameters.type
    if scaling == "linear":
        speeds = speeds / parameters.factor
    elif scaling == "proportional":
        speeds = speeds / parameters.factor
        speeds[int((parameters.partial_rotary_factor or 1) * head_dim // 2) :] = 0
    elif scaling == "llama3":
        # Slow down the pairs that turn little within the original context, and blend in between.
        turns = speeds * parameters.original_max_position_embeddings / math.tau
        low, high = parameters.low_freq_factor, parameters.high_freq_factor
        kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
        speeds = torch.lerp(speeds / parameters.factor, speeds, kept)
    angles = torch.outer(torch.arange(positions), speeds).numpy().astype(np.float64)
    table = np.concatenate([np.cos(angles), np.sin(angles)], 1, dtype=np.float32)
    return torch.from_numpy(table).to(device)
