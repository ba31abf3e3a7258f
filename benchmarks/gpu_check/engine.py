"""The core and a worker in this process, with dummy weights."""

import json
import random
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from hookspecs import GenerateRequest, SamplingParams
from hookspecs.metrics import Registry
from host.engine.core import Core
from host.plugins.claims import claims_of, with_claimants
from host.plugins.manager import Plugins, Services
from host.plugins.settings import build_settings
from host.runtime.executor import Executor
from host.worker.orders import Place
from host.worker.worker import Worker


class Engine:
    def __init__(self, config, **options):
        """`config` is the content of a config.json."""
        settings = build_settings({"load_format": "dummy", **options}, [])
        settings = with_claimants(settings, claims_of(config))
        metrics = Registry("host")
        with TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "config.json").write_text(json.dumps(config))
            services = Services(settings.config, Plugins(settings), metrics, folder, print, print)
            self.worker = worker = Worker(services, folder, Place(), settings.default_budget)
        executor = Executor(worker)
        self.core = Core(worker.config, worker.layout, executor, time.monotonic, metrics)
        if worker.overlaps:
            self.core.enable_overlap()
        self._tickets = count()

    def prompt(self, length, seed=0):
        return random.Random(f"{length} {seed}").choices(range(self.worker.vocab_size), k=length)

    def add(self, prompt, **sampling):
        ticket, params = next(self._tickets), SamplingParams(**sampling)
        self.core.add(
            ticket,
            GenerateRequest(request_id=str(ticket), prompt_token_ids=prompt, sampling=params),
        )
        return ticket

    def step(self):
        self.core.step()
        return self.core.take_outputs()

    def finish(self, tickets):
        """Each request's outputs from now on."""
        outputs = {ticket: [] for ticket in tickets}
        while self.core.num_active:
            for ticket, output in self.step().items():
                outputs[ticket].append(output)
        return list(outputs.values())
