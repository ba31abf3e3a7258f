"""Random weights for `--load-format dummy`. They depend only on their names and shapes."""

import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from hookspecs.model_files import read_json
from host.models.weight import FLOATS, Weight

PERIOD = 262_147
"""A larger tensor repeats its values, since drawing billions takes minutes. Being prime, this
does not make rows repeat."""
MEANS = [("bias", 0), ("A_log", -3)]
"""Of vectors other than norms. A delta net that forgets at once would amplify rounding."""


def declared_dtype(folder: Path) -> torch.dtype:
    """The type that its config.json names, or else bfloat16."""
    raw = read_json(folder / "config.json")
    names = [
        f"torch.{section.get(key)}"
        for section in (raw, raw.get("text_config"))
        if isinstance(section, Mapping)
        for key in ("dtype", "torch_dtype")
    ]
    return next((kind for name in names for kind in FLOATS if str(kind) == name), torch.bfloat16)


def _values(name: str, weight: Weight) -> Tensor:
    seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if not weight.dtype.is_floating_point:
        return torch.randint(1, 2**31, weight.shape, generator=seeded)
    count = math.prod(weight.shape)
    noise = torch.randn(min(count, PERIOD), generator=seeded)
    if len(weight.shape) > 1:
        noise *= weight.shape[-1] ** -0.5  # A matrix keeps its input's scale.
    else:
        noise = 0.1 * noise + next((mean for end, mean in MEANS if name.endswith(end)), 0.5)
    return noise.to(weight.dtype).repeat(math.ceil(count / PERIOD))[:count].view(weight.shape)


def dummy_weights(weights: Mapping[str, Weight]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights.items():
        yield name, _values(name, weight) if weight.fixed is None else weight.fixed
