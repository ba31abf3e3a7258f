"""Rotary position tables."""

import math

import numpy as np
import torch
from torch import Tensor

from hookspecs import ConfigError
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
    theta = parameters.rope_theta or theta
    speeds = 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
    scaling = parameters.scaling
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
    elif scaling == "yarn":
        speeds = torch.lerp(speeds, speeds / parameters.factor, _ramp(parameters, theta, head_dim))
    elif scaling == "longrope":
        long = takes_long_factors(parameters, positions)
        factors = parameters.long_factor if long else parameters.short_factor
        if len(factors) != len(speeds):
            raise ConfigError(
                f"config.json: short_factor and long_factor need {len(speeds)} entries"
            )
        speeds = speeds / torch.tensor(factors)
    angles = torch.outer(torch.arange(positions), speeds).numpy().astype(np.float64)
    table = np.concatenate([np.cos(angles), np.sin(angles)], 1, dtype=np.float32)
    return torch.from_numpy(table).mul_(_amplitude(parameters)).to(device)


def takes_long_factors(parameters: RopeParameters, positions: int) -> bool:
    """LongRoPE goes by the context length. A request's own would change its KV as it grows."""
    beyond = positions > parameters.original_max_position_embeddings
    return parameters.scaling == "longrope" and beyond


def _ramp(parameters: RopeParameters, theta: float, head_dim: int) -> Tensor:
    """How far YaRN slows each pair: from 0 for the fastest ones to 1 for the slowest."""

    def pair_that_turns(times: float) -> float:
        wavelength = parameters.original_max_position_embeddings / times
        return head_dim / 2 * math.log(wavelength / math.tau, theta)

    if theta <= 1:
        raise ConfigError("config.json: yarn needs a rope_theta above 1")
    first = pair_that_turns(parameters.beta_fast or 32)
    last = pair_that_turns(parameters.beta_slow or 1)
    if parameters.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return ((torch.arange(head_dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _amplitude(parameters: RopeParameters) -> float:
    """YaRN and LongRoPE sharpen attention, to make up for the longer context."""
    if parameters.scaling not in ("yarn", "longrope"):
        return 1
    if parameters.attention_factor:
        return parameters.attention_factor
    stretch = math.log(max(parameters.factor, 1))
    if parameters.scaling == "longrope":
        original = max(parameters.original_max_position_embeddings, 2)
        return math.sqrt(1 + stretch / math.log(original))
    if parameters.mscale and parameters.mscale_all_dim:
        return (10 + parameters.mscale * stretch) / (10 + parameters.mscale_all_dim * stretch)
    return 1 + stretch / 10
