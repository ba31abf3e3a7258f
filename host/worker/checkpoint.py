"""Reads safetensors files, one tensor at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open

from hookspecs import ConfigError
from host.model_files import weight_files
from host.models.model import Weight

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DERIVED = "rotary_emb.inv_freq"  # Old checkpoints store it, though the config determines it.


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}
        for path in weight_files(folder):
            try:
                # Mapped pages would count as a second copy of the weights.
                file = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"cannot read {path}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def _slice(self, name: str) -> Any:
        if name not in self._files:
            raise ConfigError(f"the checkpoint lacks the tensor {name}")
        return self._files[name].get_slice(name)

    def dtype(self, name: str = EMBEDDING) -> torch.dtype:
        stored = self._slice(name).get_dtype()
        if stored not in DTYPES:
            raise ConfigError(f"the tensor {name} is {stored}; weights must be {', '.join(DTYPES)}")
        return DTYPES[stored]

    def has_own_head(self) -> bool:
        """Some tied checkpoints store the head too, and some that claim to be tied are not."""
        if HEAD not in self._files:
            return False
        return not torch.equal(self._slice(HEAD)[:], self._slice(EMBEDDING)[:])

    def read(
        self, weights: Mapping[str, Weight], progress: bool = False
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's slice of each weight, once the checkpoint is known to match them."""
        for name, weight in weights.items():
            self.dtype(name)
            if (shape := tuple(self._slice(name).get_shape())) != weight.shape:
                raise ConfigError(
                    f"the tensor {name} has shape {shape}, but the model's is {weight.shape}"
                )
        for name in sorted(self._files.keys() - weights.keys() - {HEAD}):
            if not name.endswith(DERIVED):
                raise ConfigError(f"the checkpoint's tensor {name} has no place in this model")

        console = Console(stderr=True)
        quiet = not (progress and console.is_terminal)
        for name in track(weights, "Loading weights", console=console, disable=quiet):
            own = weights[name].own
            try:
                yield name, self._slice(name)[own] if own else self._files[name].get_tensor(name)
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"cannot read the tensor {name}: {error}") from None
