"""Runs transformers' vision tower in the worker, with its heavy layers on the host's kernels."""

from typing import Any

import torch
import transformers
from safetensors.torch import load
from torch import Tensor, nn
from transformers.activations import GELUTanh

from hookhost_vision.families import Family
from hookhost_vision.layers import ATTENTION, HostGelu, HostLinear, colours_last
from hookspecs.models import Builder


class Tower:
    """transformers' model without its text and audio parts. It raises if tensors are missing."""

    def __init__(self, family: Family, builder: Builder) -> None:
        self._builder = builder
        _ = family.processor  # If it fails, it must do so before any weight is declared.
        with torch.device("meta"):
            self._model = model = transformers.AutoModel.from_config(
                family.config, dtype=torch.float32, attn_implementation={"vision_config": ATTENTION}
            )
        for part in family.text_model, "audio_tower", "embed_audio":
            setattr(model, part, None)
        self._stored = {name: self._find(name) for name in model.state_dict()}
        for name, buffer in model.named_buffers():
            if name not in self._stored:
                self._put(name, torch.empty_like(buffer, device=builder.ops.device))
        model.initialize_weights()  # It computes those buffers. The weights have no memory yet.

    def declare(self) -> nn.Module:
        """Give each weight a place, which the host then fills."""
        builder, model = self._builder, self._model
        for name, module in list(model.named_modules()):
            if type(module) is nn.Linear:
                parts = {
                    self._stored[f"{name}.weight"].removesuffix(".weight"): module.out_features
                }
                bias = module.bias is not None
                layer = builder.linear(module.in_features, parts, bias=bias)
                self._put(name, HostLinear(layer, builder.ops.device))
            elif type(module) is GELUTanh:
                self._put(name, HostGelu(builder.ops))
            elif type(module) is nn.Conv2d:
                module.register_forward_hook(colours_last)
            elif hasattr(module, "is_causal"):  # It attends.
                module.host_ops = builder.ops
        for name, empty in model.state_dict(keep_vars=True).items():
            tensor = builder.tensor(self._stored[name], *empty.shape)
            is_parameter = isinstance(empty, nn.Parameter)
            self._put(name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
        whole: nn.Module = model.eval()
        return whole

    def _find(self, name: str) -> str:
        """Checkpoints differ in their prefix, and in whether SigLIP has one of its own."""
        nested = name.replace("vision_tower.", "vision_tower.vision_model.", 1)
        for stored in f"model.{name}", name, f"model.{nested}", nested:
            if self._builder.has_tensor(stored):
                return stored
        raise LookupError(f"the checkpoint lacks the tensor {name}")

    def _put(self, name: str, value: object) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self._model.get_submodule(owner), attribute, value)


class Encoder:
    """Implements `MediaEncoder`."""

    def __init__(self, family: Family, model: Any, device: torch.device) -> None:
        self._family, self._model, self._device = family, model, device

    def encode(self, data: bytes) -> Tensor:
        inputs = {name: values.to(self._device) for name, values in load(data).items()}
        inputs["pixel_values"] = self._normalize(inputs["pixel_values"])
        [rows] = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        embeddings: Tensor = rows
        return embeddings

    def _normalize(self, pixels: Tensor) -> Tensor:
        settings = self._family.processor
        values = pixels.view(-1, 3, self._family.channel_run(pixels.shape)).float()
        if settings.do_rescale:
            values *= settings.rescale_factor
        if settings.do_normalize:
            values -= values.new_tensor(settings.image_mean).view(-1, 1)
            values /= values.new_tensor(settings.image_std).view(-1, 1)
        return values.view(pixels.shape)
