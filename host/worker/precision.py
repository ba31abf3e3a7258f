"""The flags that trade accuracy for speed or memory, and where each applies."""

import logging

import torch

from hookspecs import Config, ConfigError
from hookspecs.models import ModelConfig
from host.models.builder import ModelBuilder
from host.ops.interface import HostOps

logger = logging.getLogger(__name__)


def require_kernels(config: Config, ops: HostOps) -> None:
    for flag in "quantization", "kv_cache_dtype":
        if getattr(config, flag) == "int8" and not ops.quantizes:
            raise ConfigError(
                f"--{flag.replace('_', '-')} needs the CPU's native kernels, "
                f"and these are {ops.name}"
            )


def choose_precision(
    builder: ModelBuilder, config: Config, model: ModelConfig, quantized: bool, log: bool
) -> None:
    """`quantized` is about the checkpoint. What changes results joins the builder's `choices`."""
    ops = builder.ops
    builder.quantized = bool(config.quantization)
    if config.kv_cache_dtype == "int8":
        if builder.dtype == torch.float32:
            raise ConfigError("--kv-cache-dtype int8 needs a 16-bit model; add --dtype bfloat16")
        ops.int8_kv = True
        builder.choices.add("int8_kv")
    if config.precision == "exact":
        return
    if builder.dtype == torch.float32:
        outcome = "changes nothing: the model is in float32"
    elif not ops.int16_pays:
        outcome = f"changes nothing: ops {ops.name} have nothing faster on this processor"
    else:
        ops.int16_attention = True
        builder.in_int16 = model.keeps_quantized and not (quantized or builder.quantized)
        builder.choices.add("int16_attention")
        if builder.in_int16:
            builder.choices.add("int16_matmuls")
        outcome = f"runs {'matmuls and ' * builder.in_int16}attention in int16"
    if log:
        logger.info("--precision fast %s", outcome)
