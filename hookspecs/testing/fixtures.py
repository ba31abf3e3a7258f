"""pytest fixtures, offered to every suite in an environment that has hookhost."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from hookspecs.testing import FakeClock, Server


@pytest.fixture
def fake_clock() -> FakeClock:
    return FakeClock()


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """`tiny_checkpoint(family="llama", seed=0, **config)` is a folder. Each is built once."""
    from hookspecs.testing.tiny import build_tiny

    built: dict[str, Path] = {}

    def get(family: str = "llama", seed: int = 0, **config: Any) -> Path:
        key = repr((family, seed, sorted(config.items())))
        if key not in built:
            built[key] = build_tiny(family, tmp_path_factory.mktemp(family), seed, **config)
        return built[key]

    return get


@pytest.fixture(scope="module")
def serve(tiny_checkpoint: Callable[..., Path]) -> Iterator[Callable[..., Server]]:
    """`serve(*flags, model=None)` is a running server, by default of the tiny Llama.

    A module's tests that ask for the same one share it. Use `Server` for one of your own.
    """
    running: dict[tuple[object, ...], Server] = {}
    with ExitStack() as stack:

        def get(*flags: str, model: str | Path | None = None) -> Server:
            key = (model, *flags)
            if key not in running:
                tiny = () if model else ("--threads", "1")  # More would only wait for each other.
                server = Server(model or tiny_checkpoint(), *tiny, *flags)
                running[key] = stack.enter_context(server)
            return running[key]

        yield get
