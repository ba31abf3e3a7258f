"""A hookhost plugin that reads quantized safetensors checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookspecs import Plugin, hookimpl
from hookspecs.checkpoints import Checkpoint


class Quantized(Plugin):
    """Serve GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 checkpoints with their exact weights."""

    requires_api = (1, 1)

    @hookimpl
    def host_checkpoint(self, folder: Path, raw_config: Mapping[str, Any]) -> Checkpoint | None:
        # Imported here, since it brings torch, and the launcher imports this package too.
        from hookhost_quantized.checkpoint import open_checkpoint

        return open_checkpoint(folder, raw_config)
