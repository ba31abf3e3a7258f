"""A hookhost plugin that serves LoRA adapters beside their model, in one batch.

Its parts are imported by the hooks that need them: the API process has no use for torch, nor a
worker for FastAPI.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from hookhost_lora.control import check_adapter, load_adapter, unload_adapter
from hookspecs import (
    ApiContext,
    Config,
    ConfigError,
    Model,
    Options,
    Plugin,
    RequestError,
    WorkerContext,
    hookimpl,
    option,
)

if TYPE_CHECKING:
    from fastapi import APIRouter


class LoraOptions(Options, frozen=True):
    # An adapter changes only the requests that name it, and the KV's digests cover that.
    lora_modules: Annotated[
        tuple[str, ...], option("An adapter, as NAME=PATH. PATH is a PEFT folder or a hub id.")
    ] = ()

    def __post_init__(self) -> None:
        names = [entry.partition("=")[0] for entry in self.lora_modules]
        for entry, name in zip(self.lora_modules, names, strict=True):
            if not (name and entry.partition("=")[2]):
                raise ValueError(f"--lora-modules {entry!r}: expected NAME=PATH")
            if names.count(name) > 1:
                raise ValueError(f"--lora-modules has the name {name!r} twice")

    @property
    def adapters(self) -> dict[str, str]:
        """Each one's path, by its name."""
        return dict(entry.split("=", 1) for entry in self.lora_modules)


class Lora(Plugin):
    """Serve LoRA adapters beside their model. A request's `model` picks one."""

    requires_api = (1, 1)
    Options = LoraOptions
    options: LoraOptions

    @hookimpl
    def host_check_config(self, config: Config) -> None:
        try:
            for name, path in self.options.adapters.items():
                check_adapter(config, name, path)
        except RequestError as error:
            raise ConfigError(str(error)) from None

    @hookimpl
    def host_model_loaded(self, worker: WorkerContext, model: Model) -> None:
        from hookhost_lora.loader import Loader

        loader = Loader(model, logs=worker.rank == 0)
        worker.expose("load", loader.load)
        worker.expose("unload", loader.unload)
        try:
            for name, path in self.options.adapters.items():
                loader.load(name, path)
        except RequestError as error:
            raise ConfigError(str(error)) from None

    @hookimpl
    def host_routes(self, api: ApiContext) -> "APIRouter | None":
        from hookhost_lora.routes import admin_routes

        return admin_routes(api) if api.config.admin else None

    @hookimpl
    def host_llm_methods(self, api: ApiContext) -> dict[str, Callable[..., Awaitable[object]]]:
        return {
            "load_lora_adapter": partial(load_adapter, api),
            "unload_lora_adapter": partial(unload_adapter, api),
        }
