"""The roofline: the least time in which this CPU could do a dense model's work."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from hookspecs import ConfigError, Count
from hookspecs.model_files import read_json
from host.common.model_files import quant_method

KV_BYTES = 2
WEIGHT_BYTES = {None: 2, "int8": 34 / 32}


class Machine(msgspec.Struct, frozen=True):
    """Rates are per second, and a multiply-add is two operations."""

    threads: int
    bytes_per_second: float
    float_operations: float
    int8_operations: float

    @classmethod
    def measure(cls) -> "Machine":
        probe = subprocess.run(
            [sys.executable, "-P", "-m", "host.ops.probe"], capture_output=True, text=True
        )
        if probe.returncode:
            reason = probe.stderr.strip().rpartition("\n")[2]
            raise ConfigError(f"--limits could not measure this machine: {reason}")
        return msgspec.json.decode(probe.stdout, type=cls)

    def __str__(self) -> str:
        read, floats, whole = (rate / 1e9 for rate in msgspec.structs.astuple(self)[1:])
        return (
            f"{self.threads} threads read {read:.1f} GB/s, "
            f"and do {floats:.0f} GFLOP/s, or {whole:.0f} GOP/s in int8."
        )


class Shape(msgspec.Struct, frozen=True):
    model_type: Literal["llama", "mistral", "qwen2", "qwen3"]
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None

    @classmethod
    def of(cls, folder: Path) -> "Shape":
        if method := quant_method(config := read_json(folder / "config.json")):
            raise ConfigError(f"--limits needs an unquantized model, and this one is {method}")
        try:
            return msgspec.convert(config, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(f"--limits needs a dense Llama, Mistral or Qwen: {error}") from None


@dataclass(frozen=True)
class Limits:
    """A pass takes as long as its reading or its arithmetic, whichever is slower."""

    machine: Machine
    shape: Shape
    quantization: Literal["int8"] | None

    def prefill(self, tokens: int, prompts: int = 1) -> float:
        """The last layer is left out: most of its results are never needed."""
        layers = self.shape.num_hidden_layers - 1
        return self._pass(layers, prompts * tokens, prompts, prompts * tokens**2 / 2, 0)

    def decode(self, sequences: int, context: float) -> float:
        seen = sequences * context
        return self._pass(self.shape.num_hidden_layers, sequences, sequences, seen, seen)

    def _pass(self, layers: int, rows: int, sampled: int, pairs: float, cached: float) -> float:
        shape, machine = self.shape, self.machine
        dim = shape.head_dim or shape.hidden_size // shape.num_attention_heads
        queries = dim * shape.num_attention_heads
        keys = dim * (shape.num_key_value_heads or shape.num_attention_heads)
        body = layers * shape.hidden_size * (2 * queries + 2 * keys + 3 * shape.intermediate_size)
        head = shape.hidden_size * shape.vocab_size

        weights = (body + head) * WEIGHT_BYTES[self.quantization]
        read = weights + cached * layers * 2 * keys * KV_BYTES
        rate = machine.int8_operations if self.quantization else machine.float_operations
        matmuls = 2 * (rows * body + sampled * head) / rate
        attention = 4 * pairs * layers * queries / machine.float_operations
        return max(read / machine.bytes_per_second, matmuls + attention)
