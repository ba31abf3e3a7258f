"""What every plugin that lives in a worker must do."""

import gc
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import psutil
import pytest

from hookspecs.embeddings import TableSpec
from hookspecs.testing import FakeModel, FakeWorker, call_hook, load_plugin, wait_until
from hookspecs.testing.suites.base import Suite

START_UP = [
    "host_worker_prepare",
    "host_worker_init",
    "host_embedding_provider",
    "host_model_loaded",
]


class WorkerSuite(Suite):
    """It leaves no thread, child process, descriptor or file, however far the start-up gets.

    Files are looked for in the working folder and the temporary one, which are both `tmp_path`.
    """

    cleanup_seconds: ClassVar[float] = 5
    """The host abandons a clean-up that takes longer."""
    patience_seconds: ClassVar[float] = 10
    """How long threads and processes then have to end."""

    @pytest.fixture
    def tables(self) -> Sequence[TableSpec]:
        """What `host_embedding_provider` is offered. Override this fixture to offer some."""
        return []

    @pytest.fixture
    def model(self) -> FakeModel:
        """What `host_model_loaded` is given. Override this fixture to give it weights."""
        return FakeModel()

    @pytest.mark.parametrize("last_hook", START_UP)
    def test_nothing_is_left_when_the_worker_stops_after(
        self,
        last_hook: str,
        options: Mapping[str, object],
        tables: Sequence[TableSpec],
        model: FakeModel,
        tmp_path: Path,
        monkeypatch: pytest.MonkeyPatch,
    ) -> None:
        """After the last, it is a shutdown. After any other, a later step has failed."""
        monkeypatch.chdir(tmp_path)
        # The paths of Unix sockets must be short, so they go through a link.
        with tempfile.TemporaryDirectory() as short, pytest.MonkeyPatch.context() as patch:
            Path(short, "t").symlink_to(tmp_path)
            patch.setenv("TMPDIR", f"{short}/t")
            patch.setattr(tempfile, "tempdir", f"{short}/t")
            for first_life in True, False:
                before = _resources(tmp_path)
                self._live(START_UP[: START_UP.index(last_hook) + 1], options, tables, model)
                self._require_gone(before, tmp_path, first_life)

    def _live(
        self,
        hooks: Sequence[str],
        options: Mapping[str, object],
        tables: Sequence[TableSpec],
        model: FakeModel,
    ) -> None:
        plugin, worker = load_plugin(self.plugin, **options), FakeWorker()
        offers: dict[str, list[dict[str, object]]] = {
            "host_embedding_provider": [{"table": table} for table in tables],
            "host_model_loaded": [{"model": model}],
        }
        kept = []  # The host holds on to providers until the end.
        try:
            for hook in hooks:
                for offer in offers.get(hook, [{}]):
                    kept.append(call_hook(plugin, hook, worker=worker, **offer))
                if hook == "host_worker_init":
                    worker.defer(lambda: call_hook(plugin, "host_worker_destroy", worker=worker))
            assert not worker.failures, f"it stopped the server: {worker.failures}"
        finally:
            self._close(worker)

    def _close(self, worker: FakeWorker) -> None:
        """On another thread, as the host does."""
        errors: list[BaseException] = []

        def close() -> None:
            try:
                worker.close()
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=close, daemon=True)
        thread.start()
        thread.join(self.cleanup_seconds)
        assert not thread.is_alive(), "its clean-up hangs"
        for error in errors:
            raise AssertionError(f"its clean-up raises {error!r}") from error

    def _require_gone(self, before: Mapping[object, str], folder: Path, first_life: bool) -> None:
        def left() -> list[str]:
            return sorted(
                what
                for key, what in _resources(folder).items()
                # Libraries open some at their first use, for as long as the process lives.
                if key not in before and not (first_life and what.startswith("the descriptor"))
            )

        def gone() -> bool:
            if left():
                gc.collect()  # What goes with the plugin's objects is no leak.
            return not left()

        with suppress(TimeoutError):
            wait_until(gone, self.patience_seconds)
        assert not left(), f"it leaves {', '.join(left())}"


def _resources(folder: Path) -> dict[object, str]:
    found: dict[object, str] = {one: f"the thread {one.name}" for one in threading.enumerate()}
    for child in psutil.Process().children(recursive=True):
        found[child] = f"the child process {child.pid}"
    for path in folder.rglob("*"):
        found[path] = f"the file {path.relative_to(folder)}"
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):  # The listing had one of its own.
            found[link, link.readlink()] = f"the descriptor of {link.readlink()}"
    return found
