"""A folder's safetensors files, as the host reads them. It imports torch. Since API 1.1."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hookspecs.checkpoints import StoredTensor
from hookspecs.errors import ConfigError
from hookspecs.model_files import weight_files

__all__ = ["TensorFiles"]

_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}


class TensorFiles:
    """Implements `Checkpoint`. A tensor's `dtype` is None if the host knows no such type."""

    def __init__(self, folder: Path) -> None:
        self.stored: dict[str, StoredTensor] = {}
        self.misplaced: dict[str, Path] = {}
        """The tensors that the index puts in a file which lacks them."""
        self._files: dict[str, Any] = {}
        for path, listed in weight_files(folder).items():
            try:
                # Mapped pages would count as a second copy of the weights.
                file = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"cannot read {path}: {error}") from None
            held = set(file.keys())
            self.misplaced |= dict.fromkeys((listed or held) - held, path)
            for key in sorted(held & (listed or held)):
                if (earlier := self.stored.get(key)) and earlier.file:
                    files = f"{earlier.file.name} and {path.name}"
                    raise ConfigError(f"{files} both hold {key}, and no index says which to use")
                view, self._files[key] = file.get_slice(key), file
                dtype = _DTYPES.get(view.get_dtype())
                self.stored[key] = StoredTensor(tuple(view.get_shape()), dtype, file=path)

    def read(self, name: str) -> Tensor:
        try:
            tensor: Tensor = self._files[name].get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"cannot read the tensor {name}: {error}") from None
        return tensor
