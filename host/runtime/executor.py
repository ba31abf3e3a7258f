"""All ranks' workers, as the core sees them from rank 0."""

import hashlib
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from hookspecs import ConfigError, RequestError
from host.runtime.links import Link
from host.worker.orders import (
    PATIENCE_SECONDS,
    Copy,
    Drop,
    Invoke,
    Order,
    Outcome,
    Settle,
    State,
    Transfer,
)
from host.worker.step import Chunk, Pending
from host.worker.transports import start_transfer

if TYPE_CHECKING:
    from host.worker.worker import Worker


class Executor:
    def __init__(
        self,
        worker: "Worker",
        links: Sequence[Link] = (),
        shield: Callable[[], AbstractContextManager[None]] = nullcontext,
        settings: object = None,
    ) -> None:
        """`settings` are those of plugins that change results."""
        self._worker = worker
        self.vocab_size = worker.vocab_size
        self._links = links
        self._shield = shield
        self._settings = settings
        self.variants: dict[str, bytes] = {}
        """Each one's digest, by its name. It changes in place."""
        self.unnamed: set[bytes] = set()
        """The variants that the workers keep only for the requests that began with them."""
        self.settle(load=True)
        for rank, state in enumerate(self._states):
            if problem := _differing(rank, self.variants, state.variants):
                raise ConfigError(problem)

    def launch(self, chunks: Sequence[Chunk]) -> Pending:
        if not self._links:
            return self._worker.runner.lead(chunks, self._announce)
        with self._shield():  # The other ranks wait for this one until the pass has ended.
            results = self._worker.runner.lead(chunks, self._announce)()
        return lambda: results

    def never_sample(self, token_ids: Sequence[int]) -> None:
        self._worker.runner.never_sample(token_ids)

    def copy(self, order: Copy) -> None:
        self._announce(order)
        self._worker.obey(order)

    def drop_unnamed(self, used: Set[bytes | None]) -> None:
        for digest in self.unnamed - used:
            self.unnamed.remove(digest)
            self._announce(order := Drop(digest))
            self._worker.obey(order)

    def invoke(self, order: Invoke) -> list[Outcome]:
        """Each rank's. They all want the same changes, so call `settle` afterwards."""
        outcomes: list[Outcome] = self._ask(order, order.timeout)
        failed = {
            rank: outcome for rank, outcome in enumerate(outcomes) if outcome.error is not None
        }
        if failed:
            text = "; ".join(f"rank {rank}: {outcome.error}" for rank, outcome in failed.items())
            # A rank that timed out may only have waited for one that raised.
            raise RequestError(text, status=min(outcome.status for outcome in failed.values()))
        for rank, outcome in enumerate(outcomes):
            if odd := sorted({*outcome.loads} ^ {*outcomes[0].loads}):
                problem = f"only one of ranks 0 and {rank} loaded {odd[0]}, so nothing has changed"
                raise RequestError(problem, status=500)
            if differing := _differing(rank, outcomes[0].variants, outcome.variants):
                raise RequestError(f"{differing}, so nothing has changed", status=500)
        return outcomes

    def settle(self, load: bool) -> None:
        self._states: list[State] = self._ask(Settle(load))
        named = self._states[0].variants
        self.unnamed = {*self.unnamed, *self.variants.values()} - {*named.values()}
        self.variants.clear()
        self.variants |= named
        self.fingerprint = self._fingerprint([state.digest for state in self._states])
        wholes = [state.unsharded_digest for state in self._states]
        self.unsharded_fingerprint = self._fingerprint(wholes if len({*wholes}) > 1 else wholes[:1])

    def handshakes(self, owner: str) -> list[bytes]:
        return [state.handshakes[owner] for state in self._states if owner in state.handshakes]

    def transfer(self, order: Transfer) -> list[Future[None]]:
        theirs = [link.start(order) for link in self._links]
        return [start_transfer(self._worker.transports, order), *theirs]

    def _fingerprint(self, digests: list[str]) -> str:
        decisive = [version("hookhost"), digests, self._settings]  # Stored KV outlives a release.
        return hashlib.sha256(repr(decisive).encode()).hexdigest()

    def _announce(self, order: Order) -> None:
        for link in self._links:
            link.send(order)

    def _ask(self, order: Order, seconds: float = 0) -> list[Any]:
        self._announce(order)
        own = self._worker.obey(order)
        return [own, *(link.answer(seconds + PATIENCE_SECONDS) for link in self._links)]


def _differing(rank: int, ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    odd = {name for name, _ in ours.items() ^ theirs.items()}
    return f"ranks 0 and {rank} differ in the variant {min(odd)!r}" if odd else None
