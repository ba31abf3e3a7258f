"""GGUF files. The launcher describes one in a folder, and each worker reads its tensors."""

from pathlib import Path

from hookhost_gguf.index import INDEX, read_index
from hookspecs import Config, Plugin, hookimpl
from hookspecs.checkpoints import Checkpoint


class GGUF(Plugin):
    """Serve a GGUF file, from the disk or the Hugging Face hub."""

    requires_api = (1, 1)

    @hookimpl
    def host_model_source(self, config: Config, scratch: Path) -> Path | None:
        from hookhost_gguf.source import prepare

        return prepare(config, scratch)

    @hookimpl
    def host_checkpoint(self, folder: Path) -> Checkpoint | None:
        if not (folder / INDEX).is_file():
            return None
        from hookhost_gguf.checkpoint import GGUFCheckpoint  # It imports torch.

        return GGUFCheckpoint(read_index(folder))
