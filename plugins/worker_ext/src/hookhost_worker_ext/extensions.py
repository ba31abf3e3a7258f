"""Users' extension classes: their checks, their lifecycle, and calls of their methods."""

import asyncio
import difflib
import inspect
import logging
import os
import pkgutil
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import msgspec

from hookspecs import ConfigError, Model, RequestError, WorkerContext

logger = logging.getLogger(__name__)

PREPARE, INIT = "prepare_worker_extension", "init_worker_extension"
LOADED, DESTROY = "worker_extension_model_loaded", "destroy_worker_extension"
HOOKS = (PREPARE, INIT, LOADED, DESTROY)


class Extension:
    """An instance of one class. As in vLLM, the class's `__init__` does not run."""

    def __init__(self, name: str, attributes: dict[str, object]) -> None:
        self.name = name
        cls = _import(name)
        for attribute in attributes.keys() & dir(cls):
            raise ConfigError(f"{name} defines {attribute}, which is the worker's")
        self.instance: Any = object.__new__(cls)
        self.instance.__dict__.update(attributes)
        self.hooks = {hook: self._hook(hook) for hook in HOOKS if hasattr(cls, hook)}
        self.methods = {
            method: getattr(self.instance, method)
            for method, member in inspect.getmembers(cls, inspect.isroutine)
            if callable(member) and not method.startswith("_") and method not in HOOKS
        }
        for method in self.methods:
            for hook in difflib.get_close_matches(method, HOOKS, n=1, cutoff=0.9):
                if hook not in self.hooks and not method.endswith(hook):
                    raise ConfigError(f"{name}.{method} is not a hook; did you mean {hook}?")

    def run(self, hook: str) -> None:
        try:
            if hook in self.hooks:
                self.hooks[hook]()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            logger.exception("%s.%s failed", self.name, hook)
            problem = f"{self.name}.{hook} raised {type(error).__name__}: {error}"
            raise ConfigError(problem) from None

    def _hook(self, hook: str) -> Callable[[], object]:
        method: Callable[[], object] = getattr(self.instance, hook)
        lazy = inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction
        if any(test(method) for test in lazy):
            raise ConfigError(f"{self.name}.{hook} is async or a generator, and would never run")
        try:
            inspect.signature(method).bind()
        except (TypeError, ValueError):
            raise ConfigError(f"{self.name}.{hook} must be a method that takes only self") from None
        return method


def _import(name: str) -> type:
    try:
        found = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        hint = "; is its folder on PYTHONPATH?" if isinstance(error, ModuleNotFoundError) else ""
        raise ConfigError(f"cannot import {name}: {type(error).__name__}: {error}{hint}") from None
    if not isinstance(found, type):
        raise ConfigError(f"{name} is not a class; give pkg.mod.Class or pkg.mod:Class")
    return found


class Extensions:
    def __init__(self, names: Sequence[str], worker: WorkerContext) -> None:
        self._worker = worker
        self._runner = SimpleNamespace(model=None)
        attributes = {n: getattr(worker, n) for n in ("rank", "local_rank", "world_size", "device")}
        self._all = [Extension(name, attributes | {"model_runner": self._runner}) for name in names]
        self._owners: dict[str, Extension] = {}
        for extension in self._all:
            if names.count(extension.name) > 1:
                raise ConfigError(f"the extension {extension.name} is named twice")
            for method in extension.methods:
                if (first := self._owners.setdefault(method, extension)) is not extension:
                    raise ConfigError(f"{first.name} and {extension.name} both define {method}")

    def prepare(self) -> None:
        for extension in self._all:
            extension.run(PREPARE)

    def init(self) -> None:
        if self._all and not self._worker.tp_group:
            _make_group_of_one()
        for extension in self._all:
            extension.instance.__dict__["device"] = self._worker.device  # It was not yet chosen.
            extension.run(INIT)
            if DESTROY in extension.hooks:
                self._worker.defer(extension.hooks[DESTROY])

    def model_loaded(self, model: Model) -> None:
        self._runner.model = model
        for extension in self._all:
            extension.run(LOADED)

    def call(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        if method not in self._owners:
            offered = ", ".join(self._owners) or "none"
            raise RequestError(
                f"{method!r} is not a public method of an extension (have: {offered})"
            )
        function = self._owners[method].methods[method]
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise RequestError(f"{method}: {error}") from None
        result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        return msgspec.to_builtins(result, builtin_types=[bytes], enc_hook=_as_data)


def _as_data(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _make_group_of_one() -> None:
    """So that an extension's collectives work on one rank as they do on several."""
    from torch import distributed

    if not distributed.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
