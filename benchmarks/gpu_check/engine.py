"""The core and a worker in this process."""

import json
import random
import time
import weakref
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from hookspecs import GenerateRequest, SamplingParams
from hookspecs.metrics import Registry
from hookspecs.model_files import read_json
from host.engine.core import Core
from host.plugins.claims import claims_of, with_claimants
from host.plugins.discovery import load_plugins
from host.plugins.manager import Plugins, Services
from host.plugins.settings import build_settings
from host.runtime.executor import Executor
from host.worker.orders import Place
from host.worker.worker import Worker


def _defer(stack, _, cleanup):
    stack.callback(cleanup)


class Engine:
    def __init__(self, config, plugins=(), **options):
        """`config` is the content of a config.json, or a checkpoint's folder."""
        self.closing, metrics = ExitStack(), Registry("host")
        folder = scratch = Path(self.closing.enter_context(TemporaryDirectory()))
        if isinstance(config, Path):
            folder, config = config, read_json(config / "config.json")
        else:
            (folder / "config.json").write_text(json.dumps(config))
            options["load_format"] = "dummy"
        settings = build_settings(options, load_plugins(plugins))
        settings = with_claimants(settings, claims_of(config))
        weakref.finalize(self, self.closing.close)
        defer = partial(_defer, self.closing)
        services = Services(settings.config, Plugins(settings), metrics, scratch, print, defer)
        self.worker = worker = Worker(services, folder, Place(), settings.default_budget)
        executor = Executor(worker)
        self.core = Core(worker.config, worker.layout, executor, time.monotonic, metrics)
        self.core.variants = executor.variants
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
