"""A hookhost plugin that lets short prompts overtake long ones, but not for ever."""

from typing import Annotated

from msgspec import Meta

import hookspecs
from hookspecs import (
    Plugin,
    RequestView,
    SchedulerView,
    SchedulingPolicy,
    StepPlan,
    StepReport,
    hookimpl,
    option,
)


class ShortestFirst(Plugin):
    """Let short prompts overtake long ones, but not for ever."""

    requires_api = (1, 0)

    class Options(hookspecs.Options, frozen=True):
        my_plugin_delay: Annotated[
            Annotated[float, Meta(ge=0)],
            option("Seconds for which each token of a prompt lets later prompts overtake it."),
        ] = 0.01

    options: Options

    @hookimpl
    def host_scheduling_policy(self) -> SchedulingPolicy:
        return self

    def plan(self, view: SchedulerView) -> StepPlan:
        return StepPlan(prefill_order=sorted(view.prefills, key=self.deadline))

    def observe(self, report: StepReport) -> None:
        pass

    def deadline(self, request: RequestView) -> float:
        # By length alone, a steady flow of short prompts would starve a long one.
        return request.arrival_time + self.options.my_plugin_delay * request.remaining_tokens
