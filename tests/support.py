"""What several test modules share."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from hookspecs.metrics import Registry
from hookspecs.testing import make_request as request
from hookspecs.testing import only_error, random_prompt, run_host
from host.engine.core import Core
from host.engine.executor import Executor
from host.loader import load_plugins
from host.plugins import Plugins, Services
from host.settings import build_settings
from host.worker.orders import Place

__all__ = ["REAL_MODEL", "Engine", "events", "only_error", "random_prompt", "request", "run_host"]

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


class Engine:
    """The real core and worker in this process, where they start in milliseconds."""

    def __init__(self, folder, plugins=(), **options):
        """Plugins get only their workers' hooks, and need a `with` block."""
        from host.worker.worker import Worker

        options = {"kv_cache_tokens": 8192, "max_num_seqs": 8, "threads": 1} | options
        settings = build_settings(options, load_plugins(plugins))
        self.metrics, self.failures = Registry("host"), []
        with ExitStack() as stack:
            runtime_dir = Path(stack.enter_context(TemporaryDirectory())) if plugins else None
            services = Services(
                settings.config,
                Plugins(settings),
                self.metrics,
                runtime_dir,
                self.failures.append,
                lambda _, cleanup: stack.callback(cleanup),
            )
            self.worker = worker = Worker(services, Path(folder), Place())
            self.executor = Executor(worker)
            self.core = Core(
                worker.config, worker.layout, self.executor, time.monotonic, self.metrics
            )
            self._teardown = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._teardown.close()

    def run(self, *requests):
        """Each request's outputs."""
        outputs = [[] for _ in requests]
        for ticket, one in enumerate(requests):
            self.core.add(ticket, one)
        while self.core.num_active:
            self.core.step()
            for ticket, output in self.core.take_outputs().items():
                outputs[ticket].append(output)
        return outputs
