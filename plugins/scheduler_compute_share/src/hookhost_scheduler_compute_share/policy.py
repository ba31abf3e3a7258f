"""Plans each step from the share and the ITL target, and charges its time afterwards."""

import logging
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from msgspec.structs import asdict, replace

from hookhost_scheduler_compute_share.cost import CostModel
from hookhost_scheduler_compute_share.lanes import REMAINING, Lanes, even_split, within_reach
from hookhost_scheduler_compute_share.options import HALF_LIVES, HalfLife, Share, ShareOptions
from hookhost_scheduler_compute_share.share import START, Ceiling, Pressure, Turns, steer
from hookspecs import Metrics, RequestView, SchedulerView, StepPlan, StepReport

logger = logging.getLogger(__name__)

DECODE_TURN = StepPlan(prefill_token_limit=0)
GAP_AIM = 0.9
"""Steps aim at this part of the target. The rest is for noise, and for the time between steps."""
LEAST_PREFILL = 0.25
"""Of a decode step's length: what prefill adds to it even when that breaks the target."""
LEAST_HALF = 32
"""Tokens. Tapering makes no smaller chunk, however slow the device."""
SHARE_TOLERANCE = 0.01


class SharePolicy:
    def __init__(
        self, options: ShareOptions, max_num_seqs: int, clock: Callable[[], float], metrics: Metrics
    ) -> None:
        self._options = options
        self._clock = clock
        self._refill_target = options.refill_target(max_num_seqs)
        aware = options.prefill_policy == "decode-aware"
        self._lanes = Lanes(options.lanes(max_num_seqs), self._refill_target if aware else 0)
        self._gap = options.max_decode_gap_ms and options.max_decode_gap_ms / 1000
        self._costs, self._turns, self._pressure = CostModel(), Turns(), Pressure()
        self._ceiling = Ceiling()
        self._gap_limit: int | None = None  # The last plan's tokens, if the target set them.
        self._view: SchedulerView | None = None
        self._add_metrics(metrics)
        self.set_share(options.prefill_compute_share, options.prefill_compute_half_life)

    @property
    def _decoding(self) -> Sequence[RequestView]:
        return self._view.decoding if self._view else ()

    @property
    def _prefills(self) -> Sequence[RequestView]:
        return self._view.prefills if self._view else ()

    def set_share(self, share: Share, half_life: HalfLife) -> dict[str, Any]:
        self._options = replace(
            self._options, prefill_compute_share=share, prefill_compute_half_life=half_life
        )
        self._share: float | None = START if share == "auto" else share
        self._half_life: float | None = None
        if share == "auto":
            half_life = half_life or "smooth"
            self._half_life = HALF_LIVES[half_life] if isinstance(half_life, str) else half_life
        self._turns.reset()
        self._warned = False
        return self.status()

    def status(self) -> dict[str, Any]:
        return asdict(self._options) | {
            "effective_prefill_compute_share": self._share,
            "effective_prefill_compute_half_life": self._half_life,
            "effective_max_parallel_prefills": self._lanes.count,
            "effective_prefill_policy": self._options.prefill_policy,
            "effective_decode_refill_target": self._refill_target,
            "decode_pressure": self._decode_pressure(),
            "prefill_pressure": self._prefill_pressure(),
            "runnable_decodes": len(self._decoding),
            "reachable_prefill_compute_share": self._ceiling.share,
            "prefill_compute_share_overridden": self._share_overridden(),
        }

    def plan(self, view: SchedulerView) -> StepPlan:
        self._view = view
        sharing = self._share is not None and bool(view.decoding)
        drafts = self._drafts_within(self._gap, view) if self._gap and view.decoding else None
        if not view.prefills or (sharing and not self._turns.prefill_is_next):
            return DECODE_TURN if drafts is None else replace(DECODE_TURN, draft_token_limit=drafts)

        order = self._lanes.rank(view)
        budget = max(view.token_budget - len(view.decoding), 1)  # An urgent prompt may preempt.
        if self._share and view.decoding:
            budget = self._tapered(self._share, budget, order[0], view)
        count, offered = None, budget
        if self._gap and view.decoding:
            budget, count = self._within_gap(self._gap, budget, order, view)
        self._gap_limit = budget if budget < offered else None
        # Lanes whose prompts end within the step hand the rest of it on.
        chunk = even_split(budget, order[: self._lanes.count])
        return StepPlan(
            prefill_token_limit=budget,
            prefill_order=order,
            max_prefills=self._lanes.count if chunk else count,
            chunk_token_limit=chunk,
            draft_token_limit=drafts,
        )

    def observe(self, report: StepReport) -> None:
        if report.kind == "restore":
            return
        self._lanes.served(report.step_id, report.prefill_tokens)
        if report.service_seconds <= 0:  # A coarse clock: there is nothing to learn or to bill.
            return
        if self._gap or report.contended:
            self._costs.learn(report)
        if self._gap and report.decode_tokens and report.service_seconds > self._gap:
            self._gap_misses.inc()
        prefill, decode = self._bill(report)
        tokens = sum(report.prefill_tokens.values())
        if prefill:
            self._pressure.prefilled(tokens, prefill)
        if decode:
            self._pressure.decoded(self._clock(), decode)
        if not report.contended:
            self._turns.reset()
            return

        self._prefill_seconds.inc(prefill)
        self._decode_seconds.inc(decode)
        # A much shorter step was held back by the cost model's caution, and not by the target.
        if self._gap and tokens == self._gap_limit and report.service_seconds > self._gap / 2:
            self._ceiling.add(prefill, decode)
            self._warn_if_overridden()
        if self._share is not None:
            self._turns.charge(self._share, prefill, decode)
            if self._half_life and self._pressure.measured and self._prefills:
                ratio = self._prefill_pressure() / self._decode_pressure()
                self._share = steer(self._share, ratio, report.service_seconds, self._half_life)

    def _bill(self, report: StepReport) -> tuple[float, float]:
        """A step's seconds for prefill and for decode."""
        seconds = report.service_seconds
        if not report.prefill_tokens:
            return 0, seconds
        if not (self._gap and report.decode_tokens):
            return seconds, 0
        # With a chunk this small, the decodes in the same step take a large part of its time.
        decode = seconds * self._costs.decode_part(report)
        return seconds - decode, decode

    def _tapered(self, share: float, budget: int, first: RequestView, view: SchedulerView) -> int:
        """At most half of the backlog, since decode is never compensated for the last chunk.

        A backlog whose tokens take no longer than a step's overhead is not worth another step.
        """
        for backlog in accumulate(map(REMAINING, view.prefills)):
            if backlog >= 2 * budget:
                return budget
        load = _load(view.decoding)
        seconds = self._costs.overhead_seconds(*load)
        if self._gap:  # The decodes are billed apart, and each half must still get its share.
            seconds = max(seconds, 2 * self._costs.decode_seconds(*load) * share / (1 - share))
        if backlog <= self._costs.tokens_within(seconds, first.computed_tokens):
            return budget
        return min(budget, max(backlog // 2, LEAST_HALF))

    def _within_gap(
        self, gap: float, budget: int, order: Sequence[RequestView], view: SchedulerView
    ) -> tuple[int, int]:
        """The most tokens that keep the step within the target, and of how many prompts."""
        load = _load(view.decoding)
        least = LEAST_PREFILL * self._costs.decode_seconds(*load)
        seconds = max(GAP_AIM * gap - self._costs.overhead_seconds(*load), least)
        count = wanted = 0
        for request in order:
            if count >= self._lanes.count and wanted >= budget:
                break
            depth = request.computed_tokens
            if not request.running:
                # It may turn out to be cached up to its end, or to hand its lane to a begun prompt.
                depth = max([request.remaining_tokens, *(r.computed_tokens for r in view.begun)])
            budget = min(budget, self._costs.tokens_within(seconds, depth))
            count, wanted = count + 1, wanted + request.remaining_tokens
        return budget, count

    def _drafts_within(self, gap: float, view: SchedulerView) -> int:
        """The most drafted tokens that keep a step of decodes within the target."""
        streams, context = _load(view.decoding)
        seconds = GAP_AIM * gap - self._costs.overhead_seconds(streams, context)
        return self._costs.tokens_within(seconds, context // streams) if seconds > 0 else 0

    def _gap_unreachable(self) -> bool:
        if not (self._gap and self._decoding):
            return False
        return (1 + LEAST_PREFILL) * self._costs.decode_seconds(*_load(self._decoding)) > self._gap

    def _share_overridden(self) -> bool:
        share, reachable = self._share, self._ceiling.share
        return share is not None and reachable is not None and reachable < share - SHARE_TOLERANCE

    def _warn_if_overridden(self) -> None:
        if self._share_overridden() and not self._warned:
            self._warned = True
            logger.warning(
                "--max-decode-gap-ms %g overrides the prefill compute share of %.3g: the decodes "
                "leave prefill only %.2f of a step; raise the target or lower the share",
                self._options.max_decode_gap_ms,
                self._share,
                self._ceiling.share,
            )

    def _decode_pressure(self) -> float:
        return self._pressure.on_decode(self._clock()) if self._decoding else 1.0

    def _prefill_pressure(self) -> float:
        return self._pressure.on_prefill(
            self._clock(), within_reach(self._view) if self._view else ()
        )

    def _add_metrics(self, metrics: Metrics) -> None:
        seconds = metrics.counter(
            "scheduler_compute_seconds", "Time in steps where both classes could run.", ["class"]
        )
        self._prefill_seconds, self._decode_seconds = map(seconds.labels, ("prefill", "decode"))
        self._gap_misses = metrics.counter(
            "scheduler_decode_gap_misses", "Steps that held streams for longer than the target."
        )
        pressure = metrics.gauge("scheduler_compute_pressure", "A class's slowdown.", ["class"])
        pressure.labels("prefill").set_function(self._prefill_pressure)
        pressure.labels("decode").set_function(self._decode_pressure)
        metrics.gauge(
            "scheduler_prefill_compute_share", "The share in force; 0 if sharing is off."
        ).set_function(lambda: self._share or 0)
        metrics.gauge(
            "scheduler_prefill_compute_share_overridden",
            "1 if the ITL target held recent prefills below their share.",
        ).set_function(self._share_overridden)
        metrics.gauge(
            "scheduler_local_prefill_backlog_tokens", "Prompt tokens still to compute."
        ).set_function(lambda: sum(map(REMAINING, self._prefills)))
        metrics.gauge(
            "scheduler_decode_gap_unreachable", "1 while the streams alone nearly fill the target."
        ).set_function(self._gap_unreachable)


def _load(decoding: Sequence[RequestView]) -> tuple[int, int]:
    return len(decoding), sum(request.computed_tokens for request in decoding)
