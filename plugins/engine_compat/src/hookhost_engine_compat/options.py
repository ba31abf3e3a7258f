"""The plugin's settings, and what becomes of the host's own when another engine runs."""

import re
from typing import Annotated, Any

import msgspec

from hookspecs import Config, ConfigError, Options, option
from hookspecs.config import EngineConfig

KEYWORDS = ("session_id", "priority")
"""What a request may add to the call of `generate`."""

SERVER_SETTINGS = {*Config.__struct_fields__} - {*EngineConfig.__struct_fields__}
SERVER_SETTINGS |= {"generation_config"}
SERVER_SETTINGS -= {"gpu_memory_utilization", "logprobs_mode"}
"""The host applies these itself, whatever the engine."""

FORWARDED_SETTINGS = {
    "model",
    "revision",
    "dtype",
    "gpu_memory_utilization",
    "load_format",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "tensor_parallel_size",
}
"""These have the same name and meaning in vLLM. Any other is refused, unless at its default."""


def flag(name: str, value: object = None) -> str:
    return ("--no-" if value is False else "--") + name.replace("_", "-")


class CompatOptions(Options, frozen=True):
    engine: Annotated[
        str | None,
        option("vllm, or pkg.mod:factory. Default: the built-in engine.", changes_results=True),
    ] = None
    engine_args: Annotated[
        dict[str, Any] | None,
        option("A JSON object of arguments for that engine.", changes_results=True),
    ] = None
    engine_keywords: Annotated[
        tuple[str, ...] | None,
        option(
            "Which of session_id and priority its generate takes; '' for neither. "
            "Default: what its signature says."
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.engine is None:
            for name in ("engine_args", "engine_keywords"):
                if getattr(self, name) is not None:
                    raise ValueError(f"{flag(name)} needs --engine")
        elif not re.fullmatch(r"vllm|\w[\w.]*:\w[\w.]*", self.engine):
            raise ValueError(f"--engine {self.engine!r} is neither vllm nor pkg.mod:factory")
        for name in self.engine_keywords or ():
            if name not in KEYWORDS:
                raise ValueError(f"--engine-keywords takes {' and '.join(KEYWORDS)}, not {name!r}")

    def arguments_for(self, config: Config) -> dict[str, Any]:
        """`--engine-args`, the model, and those of the host's settings that were changed."""
        arguments, defaults = dict(self.engine_args or {}), Config()
        for name, value in msgspec.structs.asdict(config).items():
            if name in SERVER_SETTINGS or (name != "model" and value == getattr(defaults, name)):
                continue
            if name not in FORWARDED_SETTINGS:
                raise ConfigError(
                    f"{flag(name, value)} is a setting of the built-in engine; "
                    f"give {self.engine} its own in --engine-args"
                )
            if arguments.setdefault(name, value) != value:
                raise ConfigError(
                    f"--engine-args sets {name} to {arguments[name]!r}, "
                    f"but the host's {flag(name, value)} sets it to {value!r}"
                )
        return arguments
