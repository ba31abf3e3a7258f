"""Finds the function that builds an engine, and fits the arguments to its parameters."""

import inspect
import os
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

from hookhost_engine_compat.options import FORWARDED_SETTINGS, flag
from hookspecs import ConfigError

MAPPING_NAMES = {"engine_args", "args"}
OPTIONAL = {"model", "max_model_len"}
"""A factory need not take these: the host has the tokenizer, and holds requests to the length."""


def build_vllm(**arguments: Any) -> Any:
    # A forked engine would inherit the server's listening socket and its running event loop.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    try:
        settings = import_module("vllm.engine.arg_utils").AsyncEngineArgs
        engine = import_module("vllm.v1.engine.async_llm").AsyncLLM
    except ImportError as error:
        raise ConfigError(f"--engine vllm needs vLLM in this environment: {error}") from None
    try:
        # Under its default policy, vLLM takes a request's priority and does not use it.
        checked = settings(**{"scheduling_policy": "priority", **arguments})
    except TypeError as error:
        raise ConfigError(f"vLLM refuses --engine-args: {error}") from None
    return engine.from_engine_args(checked)


def bind_factory(name: str, arguments: Mapping[str, Any]) -> Callable[[], Any]:
    """The factory that `--engine` names, ready to call.

    A parameter gets the argument of its name. `**kwargs`, or one named `engine_args` or `args`,
    gets the rest. Other required parameters get the model, and then the rest as a dict.
    """
    factory = build_vllm if name == "vllm" else _find(name)
    parameters = _parameters(factory)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    rest = dict(arguments)
    values = {p.name: rest.pop(p.name) for p in named if p.name in rest}
    unfilled = [p for p in named if p.name not in values]
    mapping = next((p.name for p in unfilled if p.name in MAPPING_NAMES), None)
    for parameter in unfilled:
        if parameter.name == mapping or parameter.default is not parameter.empty:
            continue
        if "model" in rest:
            values[parameter.name] = rest.pop("model")
        elif mapping is None:
            mapping = parameter.name
        else:
            raise ConfigError(f"{name} needs {parameter.name}; give it in --engine-args")

    if mapping:
        values[mapping] = rest
    elif any(p.kind is p.VAR_KEYWORD for p in parameters):
        values |= rest
    elif refused := sorted(rest.keys() - OPTIONAL):
        key = refused[0]
        source = f"{flag(key, rest[key])} or " if key in FORWARDED_SETTINGS else ""
        raise ConfigError(f"{name} does not take {key}; leave it out of {source}--engine-args")
    positional = [values.pop(p.name, p.default) for p in named if p.kind is p.POSITIONAL_ONLY]
    return partial(factory, *positional, **values)


def _find(name: str) -> Callable[..., Any]:
    try:
        factory: object = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot import --engine {name}: {error}") from None
    if not callable(factory):
        raise ConfigError(f"--engine {name} is a {type(factory).__name__}, not a factory")
    return factory


def _parameters(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(factory).parameters.values())
    except (TypeError, ValueError):
        return []
