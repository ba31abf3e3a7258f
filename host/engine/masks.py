"""Computes constraints' token masks off the step loop, so that a slow one delays only its request.

A sequence whose mask is not ready sits steps out. Its latest output waits too, since the constraint
decides whether that is the last. Calls with slow masks share a thread of their own, which rests
while other requests run, and a call whose masks exceed its budget fails.
"""

import time
from collections import abc
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import count
from queue import PriorityQueue
from weakref import WeakValueDictionary

from msgspec.structs import replace

from hookspecs import GenerateOutput, RequestError
from host.engine.sequence import Sequence
from host.engine.structured.grammar import refusal
from host.worker.step import Mask

# In CPU time, for all choices of one call together.
BUDGET_SECONDS, BUDGET_A_TOKEN = 5, 0.01
SLOW_SECONDS = 0.003
"""A call is slow while the moving average of its masks' times is above this."""
DRAFT_SECONDS = 0.01
"""How long a step waits for the masks along one draft."""
SMOOTHING = 1 / 8
LEAST_SECONDS = 1e-4
REST = 4
"""How many times as long as a slow mask took its thread then rests, if other requests run."""
LONGEST_REST_SECONDS = 1.0
OVER_BUDGET = (
    f"its token masks have used up their {BUDGET_SECONDS} s plus {BUDGET_A_TOKEN * 1000:g} ms "
    "a token; an ambiguous grammar is slow, so let each text match in only one way"
)


@dataclass
class Account:
    spent: float = 0
    tokens: int = 0
    average: float = 0
    turns: dict["Lane", float] = field(default_factory=dict)
    """Its latest job's place in each lane."""

    @property
    def slow(self) -> bool:
        return self.average > SLOW_SECONDS

    @property
    def overdrawn(self) -> bool:
        return self.spent > BUDGET_SECONDS + BUDGET_A_TOKEN * self.tokens

    def charge(self, seconds: float, tokens: int) -> None:
        self.spent += seconds
        self.tokens += tokens
        self.average += SMOOTHING * (seconds / tokens - self.average)


@dataclass(eq=False)
class Job:
    sequence: Sequence
    output: GenerateOutput
    account: Account
    ends: Future[bool] = field(default_factory=Future)


class Lane:
    """A thread on which calls get equal time, however many choices each has: fair queueing."""

    def __init__(self, run: abc.Callable[[Job], object]) -> None:
        self._run = run
        self._jobs: PriorityQueue[tuple[float, int, Job]] = PriorityQueue()
        self._order = count()
        self._now = 0.0
        self._thread = ThreadPoolExecutor(1)

    def add(self, jobs: list[Job]) -> None:
        for job in jobs:
            turns, cost = job.account.turns, max(job.account.average, LEAST_SECONDS)
            turns[self] = max(turns.get(self, 0), self._now) + cost
            self._jobs.put((turns[self], next(self._order), job))
        self._thread.submit(self._work)

    def _work(self) -> None:
        while not self._jobs.empty():
            self._now, _, job = self._jobs.get()
            self._run(job)


class Masks:
    def __init__(self, running: list[Sequence], wake: abc.Callable[[], object]) -> None:
        """`running` is the scheduler's list. `wake` is called, on any thread, for a late mask."""
        self.cpu_time = time.thread_time
        self._running = running
        self._wake = wake
        self._calls: WeakValueDictionary[str, Account] = WeakValueDictionary()
        self._accounts: dict[Sequence, Account] = {}
        self._jobs: dict[Sequence, Job] = {}
        self._new: list[Job] = []
        self._quick, self._slow = Lane(self._run_if_quick), Lane(self._run_and_rest)
        self._previews = ThreadPoolExecutor(1)
        self._preview: Future[None] | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    def submit(self, sequence: Sequence, output: GenerateOutput) -> None:
        """Give the output's tokens to the sequence's constraint."""
        call = sequence.request.call_id or str(sequence.ticket)
        self._accounts[sequence] = account = self._calls.setdefault(call, Account())
        self._jobs[sequence] = job = Job(sequence, output, account)
        self._new.append(job)
        sequence.ready = False

    def along(self, sequence: Sequence, draft: list[int]) -> list[Mask]:
        """The masks after a draft's tokens, as far as they come quickly and without an error."""
        assert sequence.constraint
        if self._accounts[sequence].slow or (self._preview and not self._preview.done()):
            return []
        masks: list[Mask] = []
        deadline, coming = time.monotonic() + DRAFT_SECONDS, sequence.constraint.masks_along(draft)

        def compute() -> None:
            for mask in coming:
                masks.append(mask)
                if time.monotonic() > deadline:
                    break

        self._preview = self._previews.submit(compute)
        wait([self._preview], DRAFT_SECONDS)
        return masks[:]

    def forget(self, sequence: Sequence) -> None:
        self._accounts.pop(sequence, None)
        if job := self._jobs.pop(sequence, None):
            job.ends.cancel()

    def collect(self, patience: float) -> list[tuple[Sequence, GenerateOutput | RequestError]]:
        """Start the new jobs, wait a little for the quick ones, and return those that are done."""
        new, self._new = self._new, []
        if new:
            self._quick.add(new)
            wait([job.ends for job in new if not job.account.slow], patience)
        done = [job for job in self._jobs.values() if job.ends.done()]
        for job in done:
            job.sequence.ready = True
            del self._jobs[job.sequence]
        for job in new:
            if not job.sequence.ready:
                job.ends.add_done_callback(lambda _: self._wake())
        return [(job.sequence, _outcome(job)) for job in done]

    def _run_if_quick(self, job: Job) -> None:
        if job.account.slow:
            self._slow.add([job])
        else:
            self._run(job)

    def _run_and_rest(self, job: Job) -> None:
        seconds = self._run(job)
        if not all((own := self._accounts.get(one)) and own.slow for one in self._running[:]):
            time.sleep(min(REST * seconds, LONGEST_REST_SECONDS))

    def _run(self, job: Job) -> float:
        """Returns the CPU time that it took."""
        began = self.cpu_time()
        if not job.ends.set_running_or_notify_cancel():
            return 0
        try:
            if job.account.overdrawn:
                raise refusal(OVER_BUDGET)
            ends = any(map(job.sequence.match, job.output.token_ids))
        except BaseException as error:  # A panic in llguidance is no `Exception`.
            job.ends.set_exception(error)
            return 0
        job.account.charge(seconds := self.cpu_time() - began, len(job.output.token_ids))
        job.ends.set_result(ends)
        return seconds


def _outcome(job: Job) -> GenerateOutput | RequestError:
    if error := job.ends.exception():
        return error if isinstance(error, RequestError) else refusal(str(error))
    return replace(job.output, finish_reason="stop") if job.ends.result() else job.output
