"""The real core and worker in this process, for benchmarks and tests."""

import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from hookspecs.metrics import Registry
from hookspecs.model_files import read_json
from host.engine.core import Core
from host.plugins.claims import claims_of, with_claimants
from host.plugins.manager import Plugins, Services
from host.plugins.settings import Settings
from host.runtime.executor import Executor
from host.worker.orders import Place


class InProcess:
    def __init__(self, settings: Settings, folder: Path) -> None:
        """Plugins get only their workers' hooks, and need a `with` block."""
        from host.worker.worker import Worker  # It brings torch.

        named = bool(settings.plugins)
        settings = with_claimants(settings, claims_of(read_json(folder / "config.json")))
        self.metrics, self.failures = Registry("host"), []
        with ExitStack() as stack:
            temp = Path(stack.enter_context(TemporaryDirectory())) if named else None
            services = Services(
                settings.config,
                Plugins(settings),
                self.metrics,
                temp,
                self.failures.append,
                lambda _, cleanup: stack.callback(cleanup),
            )
            self.worker = worker = Worker(services, folder, Place(), settings.default_budget)
            self.executor = Executor(worker)
            self.core = Core(
                worker.config, worker.layout, self.executor, time.monotonic, self.metrics
            )
            self.core.logits_processors = worker.logits_processors
            self.core.variants = self.executor.variants
            self.core.poolers = worker.poolers
            self._teardown = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._teardown.close()
