"""What several test modules share."""

import json
from pathlib import Path

from hookspecs.testing import make_request as request
from hookspecs.testing import only_error, random_prompt, run_host
from host.plugins.discovery import load_plugins
from host.plugins.settings import build_settings
from in_process import InProcess

__all__ = ["REAL_MODEL", "Engine", "events", "only_error", "random_prompt", "request", "run_host"]

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def draft_model_of(engine):
    [plugin] = engine.worker._plugins._managers["speculate"].get_plugins()
    return plugin._model


class Engine(InProcess):
    """With small limits, so that it starts in milliseconds."""

    def __init__(self, folder, plugins=(), **options):
        options = {"kv_cache_tokens": 8192, "max_num_seqs": 8, "threads": 1} | options
        super().__init__(build_settings(options, load_plugins(plugins)), Path(folder))

    def run(self, *requests):
        """Each request's outputs."""
        for ticket, one in enumerate(requests):
            self.core.add(ticket, one)
        return self.finish(len(requests))

    def finish(self, count):
        """The outputs of the requests that have been added, whose tickets count from 0."""
        outputs = [[] for _ in range(count)]
        while self.core.num_active:
            self.core.step()
            for ticket, output in self.core.take_outputs().items():
                outputs[ticket].append(output)
        return outputs
