"""Time that moves only when a test says so."""


class FakeClock:
    """Call it to read it, like `time.monotonic` or `EngineContext.clock`."""

    def __init__(self, now: float = 0.0) -> None:
        self.now = now

    def __call__(self) -> float:
        return self.now

    def advance(self, seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError(f"a clock cannot advance by {seconds} s")
        self.now += seconds
