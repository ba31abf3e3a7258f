"""Plans each step from the share and the ITL target, and charges its time afterwards."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import msgspec

from hookhost_scheduler_compute_share.cost import CostModel
from hookhost_scheduler_compute_share.lanes import REMAINING, Lanes, even_split, within_reach
from hookhost_scheduler_compute_share.options import HALF_LIVES, HalfLife, Share, ShareOptions
from hookhost_scheduler_compute_share.share import START, Pressure, Turns, steer
from hookspecs import Metrics, RequestView, SchedulerView, StepPlan, StepReport

DECODE_TURN = StepPlan(prefill_token_limit=0)
GAP_AIM = 0.9
"""Steps aim at this part of the target. The rest is for noise, and for the time between steps."""
LEAST_PREFILL = 0.25
"""Of a decode step's length: what prefill adds to it even when that breaks the target."""
LAST_CHUNK = 32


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
        self._options = msgspec.structs.replace(
            self._options, prefill_compute_share=share, prefill_compute_half_life=half_life
        )
        self._share: float | None = START if share == "auto" else share
        self._half_life: float | None = None
        if share == "auto":
            half_life = half_life or "smooth"
            self._half_life = HALF_LIVES[half_life] if isinstance(half_life, str) else half_life
        self._turns.reset()
        return self.status()

    def status(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self._options) | {
            "effective_prefill_compute_share": self._share,
            "effective_prefill_compute_half_life": self._half_life,
            "effective_max_parallel_prefills": self._lanes.count,
            "effective_prefill_policy": self._options.prefill_policy,
            "effective_decode_refill_target": self._refill_target,
            "decode_pressure": self._decode_pressure(),
            "prefill_pressure": self._prefill_pressure(),
            "runnable_decodes": len(self._decoding),
        }

    def plan(self, view: SchedulerView) -> StepPlan:
        self._view = view
        sharing = self._share is not None and bool(view.decoding)
        if not view.prefills or (sharing and not self._turns.prefill_is_next):
            return DECODE_TURN

        order = self._lanes.rank(view)
        budget = max(view.token_budget - len(view.decoding), 1)  # An urgent prompt may preempt.
        if sharing:
            budget = _tapered(budget, view.prefills)
        count = None
        if self._gap and view.decoding:
            budget, count = self._within_gap(self._gap, budget, order, view)
        # Lanes whose prompts end within the step hand the rest of it on.
        chunk = even_split(budget, order[: self._lanes.count])
        return StepPlan(
            prefill_token_limit=budget,
            prefill_order=order,
            max_prefills=self._lanes.count if chunk else count,
            chunk_token_limit=chunk,
        )

    def observe(self, report: StepReport) -> None:
        if report.kind == "restore":
            return
        self._lanes.served(report.step_id, report.prefill_tokens)
        if report.service_seconds <= 0:  # A coarse clock: there is nothing to learn or to bill.
            return
        if self._gap:
            self._costs.learn(report)
            if report.decode_tokens and report.service_seconds > self._gap:
                self._gap_misses.inc()
        prefill, decode = self._bill(report)
        if prefill:
            self._pressure.prefilled(sum(report.prefill_tokens.values()), prefill)
        if decode:
            self._pressure.decoded(self._clock(), decode)
        if not report.contended:
            self._turns.reset()
            return

        self._prefill_seconds.inc(prefill)
        self._decode_seconds.inc(decode)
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

    def _within_gap(
        self, gap: float, budget: int, order: Sequence[RequestView], view: SchedulerView
    ) -> tuple[int, int]:
        """The most tokens that keep the step within the target, and of how many prompts."""
        decode = self._costs.decode_seconds(*_load(view.decoding))
        seconds = max(GAP_AIM * gap - decode, LEAST_PREFILL * decode)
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

    def _gap_unreachable(self) -> bool:
        if not (self._gap and self._decoding):
            return False
        return (1 + LEAST_PREFILL) * self._costs.decode_seconds(*_load(self._decoding)) > self._gap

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
            "scheduler_local_prefill_backlog_tokens", "Prompt tokens still to compute."
        ).set_function(lambda: sum(map(REMAINING, self._prefills)))
        metrics.gauge(
            "scheduler_decode_gap_unreachable", "1 while the streams alone nearly fill the target."
        ).set_function(self._gap_unreachable)


def _load(decoding: Sequence[RequestView]) -> tuple[int, int]:
    return len(decoding), sum(request.computed_tokens for request in decoding)


def _tapered(budget: int, prefills: Sequence[RequestView]) -> int:
    """At most half of the backlog. The last chunk is never compensated, so it must be small."""
    backlog = 0
    for backlog in accumulate(map(REMAINING, prefills)):
        if backlog >= 2 * budget:
            break
    return min(budget, max(backlog // 2, LAST_CHUNK))
