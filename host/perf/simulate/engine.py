"""The real core and a plugin's policy, with a fake worker that only advances the clock."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import msgspec

from hookspecs import (
    CacheGroup,
    CacheLayout,
    Config,
    ConfigError,
    EngineError,
    GenerateRequest,
    RequestError,
    SamplingParams,
    StepReport,
)
from hookspecs.metrics import Registry
from hookspecs.ops import BLOCK_TOKENS
from host.engine.core import Core
from host.perf.bench.load import Stream
from host.perf.simulate.costs import Costs
from host.perf.simulate.trace import require_fit
from host.plugins.errors import surviving
from host.plugins.manager import PluginContext, Plugins, Services
from host.plugins.settings import Settings
from host.runtime.service import start_policy
from host.worker.orders import Copy, Transfer
from host.worker.step import Chunk, ChunkResult, Pending

CACHE_TOKENS = 2**17


def cache_tokens(config: Config) -> int:
    return config.kv_cache_tokens or CACHE_TOKENS


class Simulation:
    """Implements `host.engine.step.Executor`. Each reply repeats its prompt's first token."""

    def __init__(self, config: Config, costs: Costs, seed: int) -> None:
        self.now = 0.0
        self.streams: list[Stream] = []
        self.metrics = Registry(config.metrics_prefix)
        self._costs = costs
        self._chance = random.Random(seed)
        self._most_tokens = cache_tokens(config)
        group = CacheGroup("kv", "attention", math.ceil(self._most_tokens / BLOCK_TOKENS))
        layout = CacheLayout(BLOCK_TOKENS, [group])
        self.core = Core(config, layout, self, lambda: self.now, self.metrics)

    def send(self, sent: float, prompt: list[int], max_tokens: int, **fields: Any) -> Stream:
        """`sent` may lie within the last step, since a server reads requests only between steps."""
        require_fit(len(prompt) + max_tokens, self._most_tokens)
        ticket = len(self.streams)
        self.streams.append(stream := Stream(len(prompt), sent))
        sampling = SamplingParams(max_tokens=max_tokens)
        request = GenerateRequest(
            request_id=str(ticket), prompt_token_ids=prompt, sampling=sampling, **fields
        )
        self.core.add(ticket, request)
        return stream

    def step(self) -> None:
        if not self.core.step():
            raise EngineError("the scheduler has nothing that it can run")
        for ticket, output in self.core.take_outputs().items():
            if isinstance(output, RequestError):
                raise EngineError(str(output))
            stream = self.streams[ticket]
            stream.arrivals.append(self.now)
            stream.output_tokens += 1
            stream.cached_tokens += output.cached_tokens
            stream.ended = bool(output.finish_reason)

    def run_until(self, moment: float) -> None:
        """Or until the end of the step that is then under way."""
        while self.core.num_active and self.now < moment:
            self.step()
        self.now = max(self.now, moment)

    def launch(self, chunks: Sequence[Chunk]) -> Pending:
        self.now += self._costs.draw_seconds([(c.start, c.end) for c in chunks], self._chance)
        return lambda: [ChunkResult(chunk.tokens[0] if chunk.sample else None) for chunk in chunks]

    def copy(self, order: Copy) -> None:
        raise EngineError("a simulation has no recurrent state")

    def transfer(self, order: Transfer) -> Sequence[Future[None]]:
        raise EngineError("a simulation has no connectors")


class VirtualContext(PluginContext):
    """Implements `hookspecs.EngineContext`, for an engine with no weights and no API."""

    kept_requests = 0

    def __init__(self, name: str, services: Services, core: Core) -> None:
        super().__init__(name, services)
        self.clock = core.clock
        self._core = core

    def on_step(self, listener: Callable[[StepReport], object]) -> None:
        self._core.step_listeners.append(surviving(self._name, "on_step", listener))

    def fingerprint(self) -> str:
        return "simulation"

    unsharded_fingerprint = fingerprint

    def expose(self, name: str, function: Callable[..., object]) -> None:
        """Nothing can call it."""


@contextmanager
def simulation(settings: Settings, costs: Costs, seed: int) -> Iterator[Simulation]:
    tokens, plugins = cache_tokens(settings.config), Plugins(settings)
    config = msgspec.structs.replace(settings.config, kv_cache_tokens=tokens, max_model_len=tokens)
    for name in plugins.names:
        plugins.call(name, "host_check_config", config=config)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="hookhost-")))
        made = Simulation(config, costs, seed)
        services = Services(
            config, plugins, made.metrics, folder, _fail, lambda _, cleanup: stack.callback(cleanup)
        )
        contexts = {name: VirtualContext(name, services, made.core) for name in plugins.names}
        if not start_policy(made.core, plugins, contexts) and contexts:
            raise ConfigError(f"plugin {plugins.names[0]} gives no scheduling policy")
        yield made


def _fail(reason: str) -> NoReturn:
    raise SystemExit(f"error: {reason}")  # The planner would survive an ordinary exception.
