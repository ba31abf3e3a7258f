"""Pauses the engine, and finds the moments at which no request runs."""

from collections.abc import Callable

from hookspecs import PauseMode, RequestError
from host.engine.core import Core


class Pauser:
    """While it is closed, new requests wait."""

    def __init__(self, core: Core) -> None:
        self.mode: PauseMode | None = None
        self._core = core
        self._pauses: list[Callable[[], None]] = []
        self._actions: dict[int, Callable[[], None]] = {}

    @property
    def kept_requests(self) -> int:
        return self._core.num_active if self.mode == "keep" else 0

    def pause(self, mode: PauseMode, then: Callable[[], None]) -> None:
        """`then` is called once nothing runs any more, or at a resume that comes before that."""
        self.mode = mode
        self._pauses.append(then)
        self._core.hold()
        if mode == "abort":
            self._core.interrupt()

    def resume(self) -> None:
        self.mode = None

    def when_drained(self, ticket: int, action: Callable[[], None]) -> None:
        """Call `action` once all requests have ended, or a pause keeps some so that they cannot."""
        self._core.hold()
        self._actions[ticket] = action

    def withdraw(self, ticket: int) -> None:
        """Drop the action of a caller that has left."""
        self._actions.pop(ticket, None)

    def require_nothing_kept(self) -> None:
        if kept := self.kept_requests:
            raise RequestError(
                f"a pause keeps {kept} unfinished request(s); "
                "resume, or pause with mode abort or wait",
                status=409,
            )

    def update(self) -> bool:
        """Whether it has let requests in."""
        still = self.kept_requests or not self._core.num_active
        while self._pauses and (still or not self.mode):
            self._pauses.pop(0)()
        while self._actions and still:
            self._actions.pop(next(iter(self._actions)))()
        self._core.parking.drain(bool(self._actions or self._pauses))
        return not self._actions and not self.mode and self._core.let_in()
