"""A weight format in one file: a model's other files and its tensors, pickled by torch."""

from hookspecs import Plugin, hookimpl
from hookspecs.checkpoints import QuantizedMatrix, StoredTensor


def read(path):
    import torch

    with torch.serialization.safe_globals([QuantizedMatrix]):
        return torch.load(path)


class Bundle(Plugin):
    requires_api = (1, 1)

    @hookimpl
    def host_model_source(self, config, scratch):
        if not config.model.endswith(".bundle"):
            return None
        for name, text in read(config.model)["files"].items():
            (scratch / name).write_text(text)
        (scratch / "weights").symlink_to(config.model)
        return scratch

    @hookimpl
    def host_checkpoint(self, folder):
        return Tensors(read(path)["tensors"]) if (path := folder / "weights").exists() else None


class Tensors:
    def __init__(self, tensors):
        self.read = tensors.__getitem__
        self.stored = {
            name: StoredTensor(one.shape, None, one.codes.numel())
            if isinstance(one, QuantizedMatrix)
            else StoredTensor(tuple(one.shape), one.dtype)
            for name, one in tensors.items()
        }
