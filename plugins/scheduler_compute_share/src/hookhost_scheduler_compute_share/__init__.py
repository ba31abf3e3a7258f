"""A hookhost plugin that shares compute between prefill and decode."""

from typing import TYPE_CHECKING

from hookhost_scheduler_compute_share.options import ShareOptions
from hookhost_scheduler_compute_share.policy import SharePolicy
from hookspecs import ApiContext, Config, EngineContext, Plugin, SchedulingPolicy, hookimpl

if TYPE_CHECKING:
    from fastapi import APIRouter


class ComputeShare(Plugin):
    """Keep streams smooth while long prompts arrive."""

    requires_api = (1, 1)
    Options = ShareOptions
    options: ShareOptions

    @hookimpl
    def host_check_config(self, config: Config) -> None:
        self.options.check_against(config.max_num_seqs)

    @hookimpl
    def host_scheduling_policy(self, engine: EngineContext) -> SchedulingPolicy:
        policy = SharePolicy(self.options, engine.config.max_num_seqs, engine.clock, engine.metrics)
        engine.expose("status", policy.status)
        engine.expose("set_share", policy.set_share)
        return policy

    @hookimpl
    def host_routes(self, api: ApiContext) -> "APIRouter":
        # Imported here, so that the engine's process starts without FastAPI.
        from hookhost_scheduler_compute_share.routes import fairness_routes

        return fairness_routes(api)
