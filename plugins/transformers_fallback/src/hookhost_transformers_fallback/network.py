"""Makes a transformers model, and hands its weights to the builder."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from hookspecs import ConfigError
from hookspecs.models import Builder, Fused
from hookspecs.ops import Linear
from hookspecs.validation import describe

EXPERT_PARTS = {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}


class Unsupported(Exception):
    """Why the fallback would run a model wrongly."""


@contextmanager
def refusing(model_type: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model's own code can raise anything.
        reason = error if isinstance(error, Unsupported) else describe(error)[:300]
        if "can't allocate memory" in str(error):  # torch raises a plain RuntimeError.
            reason = "its tensors, in float32, need more memory than this machine has"
        raise ConfigError(
            f"model type {model_type!r} is not supported: it has no native code, "
            f"and the fallback cannot run it: {reason}"
        ) from None


def make_network(raw: Mapping[str, Any]) -> Any:
    """Its parameters are not written, so they take no memory yet."""
    config = transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(dict(raw)))
    with no_init_weights():
        network = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    return network.eval().requires_grad_(False)


def place_weights(network: Any, tied: bool, build: Builder) -> None:
    """Linear layers move to the back end, with a tied token table. The rest stays in float32."""
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    paths = {module: name for name, module in network.named_modules()}
    moved = {
        module: _move(module, name, build)
        for module, name in paths.items()
        if type(module) in (nn.Linear, Conv1D) or module is head
    }
    if tied:  # The table is then the head's matrix.
        table, matrix = f"{paths[embedding]}.weight", f"{paths[head]}.weight"
        build.unpack(table, tuple(head.weight.shape), [matrix], lambda values: [values])
        embedding.weight = PackedTable.of(embedding.weight, moved[head])

    for tensor in chain(network.parameters(), network.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.to(build.ops.device)
    for name, tensor in network.state_dict().items():
        if not tensor.is_meta:  # Else it has moved.
            _keep(name, tensor, build)


class PackedTable(nn.Parameter):
    """Stands in for an embedding's weight, so that its module can still scale the rows."""

    layer: Linear

    @classmethod
    def of(cls, weight: Tensor, layer: Linear) -> "PackedTable":
        table = cls(weight.to("meta"), requires_grad=False)
        table.layer = layer
        return table

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.embedding:
            ids, table = args
            return table.layer.rows(ids.flatten().int()).unflatten(0, ids.shape)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def _move(module: Any, name: str, build: Builder) -> Linear:
    transposed = isinstance(module, Conv1D)
    outputs, inputs = module.weight.T.shape if transposed else module.weight.shape
    layer = build.linear(inputs, {name: outputs}, bias=module.bias is not None)
    if transposed:
        stored = f"{name}.weight"
        build.unpack(stored, (inputs, outputs), [stored], lambda values: [values.T])
    module.to("meta")  # Code that reads the matrix itself then fails, and is refused.
    module.forward = partial(_multiply, layer)
    return layer


def _multiply(layer: Linear, x: Tensor) -> Tensor:
    return layer(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


def _keep(name: str, tensor: Tensor, build: Builder) -> None:
    """transformers fuses experts' matrices, which most checkpoints store one by one."""
    shape, (owner, _, kind) = tuple(tensor.shape), name.rpartition(".")
    if build.has_tensor(name) or not (owner.endswith(".experts") and kind in EXPERT_PARTS):
        build.weight(name, shape, tensor.copy_, dtype=tensor.dtype, read=tensor.detach)
        return
    rows = shape[1] // len(EXPERT_PARTS[kind])
    for expert in range(shape[0]):
        for index, part in enumerate(EXPERT_PARTS[kind]):
            at = expert, slice(index * rows, (index + 1) * rows)
            build.weight(
                f"{owner}.{expert}.{part}_proj.weight",
                (rows, shape[2]),
                tensor[at].copy_,
                dtype=tensor.dtype,
                fused=Fused(name, shape, at),
                read=tensor[at].detach,
            )
