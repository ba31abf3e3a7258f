"""A hookhost plugin for worker extensions and live weight updates.

Its parts are imported by the hooks that need them: the API process has no use for torch, nor a
worker for FastAPI.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

import hookspecs
from hookhost_worker_ext.control import Control
from hookhost_worker_ext.extensions import Extensions
from hookspecs import (
    ApiContext,
    EngineContext,
    Generate,
    Model,
    Plugin,
    WorkerContext,
    hookimpl,
    option,
)

if TYPE_CHECKING:
    from fastapi import APIRouter


class WorkerExt(Plugin):
    """Run your own code in the workers, and push new weights without a restart."""

    requires_api = (1, 1)

    class Options(hookspecs.Options, frozen=True):
        worker_extension_cls: Annotated[
            tuple[str, ...],
            option("An extension, as pkg.mod.Class or pkg.mod:Class.", changes_results=True),
        ] = ()
        weight_transfer_timeout: Annotated[
            Annotated[float, Meta(gt=0, le=86_400)],
            option("Seconds to wait for a silent trainer."),
        ] = 120.0

    options: Options

    @hookimpl
    def host_worker_prepare(self, worker: WorkerContext) -> None:
        self._extensions = Extensions(self.options.worker_extension_cls, worker)
        self._extensions.prepare()

    @hookimpl
    def host_worker_init(self) -> None:
        self._extensions.init()

    @hookimpl
    def host_model_loaded(self, worker: WorkerContext, model: Model) -> None:
        from hookhost_worker_ext.receiver import Receiver

        self._extensions.model_loaded(model)
        worker.expose("rpc", self._extensions.call)
        receiver = Receiver(model, worker.rank, worker.device, self.options.weight_transfer_timeout)
        for name in vars(Receiver):
            if not name.startswith("_"):
                worker.expose(name, getattr(receiver, name))

    @hookimpl
    def host_engine_init(self, engine: EngineContext) -> None:
        engine.expose("kept_requests", lambda: engine.kept_requests)

    @hookimpl
    def host_wrap_generate(self, api: ApiContext, generate: Generate) -> Generate:
        self._control = Control(api, self.options.weight_transfer_timeout)
        return partial(self._control.with_version, generate)

    @hookimpl
    def host_routes(self, api: ApiContext) -> "APIRouter | None":
        from hookhost_worker_ext.routes import admin_routes

        return admin_routes(api, self._control) if api.config.admin else None

    @hookimpl
    def host_llm_methods(self) -> dict[str, Callable[..., Awaitable[object]]]:
        control = self._control
        return {
            "collective_rpc": control.collective_rpc,
            "update_weights_from_disk": control.update_weights_from_disk,
        }
