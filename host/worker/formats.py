"""Finds the plugin that reads a model's checkpoint, and checks what it gives."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hookspecs.checkpoints import Checkpoint, QuantizedMatrix
from host.ops.quantized import require_sound
from host.plugins.errors import blame, require_methods
from host.plugins.manager import Plugins


class PluginCheckpoint:
    """Implements `Checkpoint`. Its errors name the plugin."""

    def __init__(self, plugin: str, package: str, checkpoint: Checkpoint) -> None:
        require_methods(plugin, checkpoint, Checkpoint)
        self.plugin = plugin
        self.package = package
        self._checkpoint = checkpoint
        with blame(plugin, "listing its tensors"):
            self.stored = dict(checkpoint.stored)

    def read(self, name: str) -> Tensor | QuantizedMatrix:
        with blame(self.plugin, f"reading the tensor {name}"):
            values, stored = self._checkpoint.read(name), self.stored[name]
            if not isinstance(values, QuantizedMatrix if stored.packed_bytes else Tensor):
                raise TypeError(
                    "it must be a QuantizedMatrix if it has packed_bytes, else a tensor"
                )
            if isinstance(values, QuantizedMatrix):
                require_sound(values)
            if tuple(values.shape) != stored.shape:
                raise ValueError(f"it has shape {tuple(values.shape)}, not {stored.shape}")
        return values


def find_checkpoint(plugins: Plugins, ask: Callable[[str], Any]) -> PluginCheckpoint | None:
    if not (found := plugins.ask_one("the checkpoint", ask)):
        return None
    return PluginCheckpoint(found[0], plugins.classes[found[0]].distribution, found[1])
