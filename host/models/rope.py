"""Rotary position tables."""

import math

import numpy as np
import torch
from torch import Tensor

from hookspecs.models import RopeParameters
from host.ops.device import CPU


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
