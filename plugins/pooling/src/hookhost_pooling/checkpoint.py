"""The model's tensors, together with those in its modules' subfolders."""

from pathlib import Path

from torch import Tensor

from hookhost_pooling.modules import kind_of
from hookspecs.checkpoints import Checkpoint
from hookspecs.model_files import read_modules
from hookspecs.tensor_files import TensorFiles


class WithModules:
    """Implements `Checkpoint`. A module's tensors have names such as `2_Dense.linear.weight`."""

    def __init__(self, folder: Path, paths: list[str]) -> None:
        folders = {"": folder} | {f"{path}.": folder / path for path in paths}
        self._places = {
            prefix + key: (files, key)
            for prefix, files in zip(folders, map(TensorFiles, folders.values()), strict=True)
            for key in files.stored
        }
        self.stored = {name: files.stored[key] for name, (files, key) in self._places.items()}

    def read(self, name: str) -> Tensor:
        files, key = self._places[name]
        return files.read(key)


def with_modules(folder: Path) -> Checkpoint | None:
    """None if no module has weights."""
    paths = [one.path for one in read_modules(folder) if kind_of(one) in ("Dense", "LayerNorm")]
    return WithModules(folder, paths) if paths else None
