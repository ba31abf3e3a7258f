"""Safetensors files, from whose stacks of experts one can be read alone."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hookspecs import ConfigError
from hookspecs.tensor_files import TensorFiles


class Files(TensorFiles):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._headers: dict[Path, tuple[int, dict[str, Any]]] = {}

    def read_expert(self, name: str, expert: int) -> Tensor:
        """`read(name)[expert]`, for which safetensors would read the whole stack each time."""
        shape, dtype, _, path = self.stored[name]
        assert dtype and path
        out = torch.empty(shape[1:], dtype=dtype)
        with path.open("rb") as file:
            if path not in self._headers:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._headers[path] = file.tell(), header
            start, header = self._headers[path]
            file.seek(start + header[name]["data_offsets"][0] + expert * out.nbytes)
            if file.readinto(out.view(-1).view(torch.uint8).numpy().data) != out.nbytes:
                raise ConfigError(f"cannot read the tensor {name}: {path} is truncated")
        return out
