"""A rank's process, as `RankProcesses` starts it. Rank 0's holds the engine's core too."""

import gc
import io
import logging
import time
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec
from prometheus_client import disable_created_metrics

from hookspecs import ConfigError, EngineError
from hookspecs.metrics import Registry
from hookspecs.validation import describe
from host.common.logs import configure_logging
from host.engine.core import Core
from host.plugins.manager import Plugins, Services
from host.plugins.strays import naming_plugins
from host.runtime.executor import Executor
from host.runtime.heartbeat import BEAT_SECONDS, Heartbeat, beat_on_progress
from host.runtime.links import Alive, Link
from host.runtime.messages import Launch, Ready
from host.runtime.rendezvous import meet
from host.runtime.service import Service
from host.runtime.shutdown import Shutdown, Stop
from host.worker.orders import Pass, RankLost, Report, Transfer
from host.worker.transports import describe_failure, start_transfer

if TYPE_CHECKING:
    from host.worker.worker import Worker

logger = logging.getLogger("host.engine")


def serve(launch: Launch, shutdown: Shutdown, plugins: Plugins) -> NoReturn:
    config = launch.settings.config
    place, links = meet(launch, shutdown, plugins)

    # Importing torch takes seconds, so set up the shutdown handling first.
    from host.worker.worker import Worker

    metrics, folder = Registry(config.metrics_prefix), Path(launch.runtime_dir)
    services = Services(config, plugins, metrics, folder, shutdown.fail, shutdown.defer)
    worker = Worker(services, Path(launch.model_dir), place, launch.settings.default_budget)
    gc.freeze()
    gc.enable()
    if launch.rank:
        if config.node_rank:
            logger.info("Rank %s of %s has loaded its slice", launch.rank, place.world_size)
        follow(worker, links[0], shutdown)

    config = worker.config
    executor = Executor(worker, links, shutdown.shield, plugins.deciding_options)
    core = Core(config, worker.layout, executor, time.monotonic, metrics)
    core.logits_processors = worker.logits_processors
    core.variants = executor.variants
    core.poolers = worker.poolers
    if worker.overlaps:
        core.enable_overlap()
    heartbeat = Heartbeat(folder, place.world_size)
    beat_on_progress(worker.progress, heartbeat.beat)
    for link in links:
        link.on_alive = partial(heartbeat.beat, link.peer)
        link.on_alive()
    service = Service(core, executor, replace(services, config=config), heartbeat)
    ranks = f"{place.world_size} ranks of " if links else ""
    dtype = f"{config.dtype} as {config.quantization}" if config.quantization else config.dtype
    summary = (
        f"ops {worker.backend}, {dtype}, {ranks}{config.threads} threads, "
        f"a context of {config.max_model_len}"
    )
    if config.kv_cache_tokens:
        summary += f", KV for {config.kv_cache_tokens} tokens"
    if worker.family.plugin:
        summary += f", the family from plugin {worker.family.plugin}"
    tasks = frozenset(worker.poolers), worker.generates, bool(worker.embeddings)
    service.run(Ready(config, worker.vocab_size, worker.backend, summary, *tasks))


def follow(worker: "Worker", leader: Link, shutdown: Shutdown) -> NoReturn:
    def report(lease_id: int, future: Future[None]) -> None:
        leader.send(Report(lease_id, describe_failure(future)))

    beat_on_progress(worker.progress, lambda: leader.send(Alive()))
    due = 0.0
    while True:
        if (now := time.monotonic()) >= due:
            leader.send(Alive())
            due = now + BEAT_SECONDS
        order = leader.receive(due - now)
        if isinstance(order, Transfer):
            start_transfer(worker.transports, order).add_done_callback(
                partial(report, order.lease.id)
            )
        elif order:
            with shutdown.shield() if isinstance(order, Pass) else nullcontext():
                if answer := worker.obey(order):
                    leader.send(answer)


def main() -> None:
    gc.disable()  # Start-up makes many objects, and little garbage.
    disable_created_metrics()
    with io.FileIO(0, closefd=False) as lifeline:  # A buffer would swallow the orders after it.
        launch = msgspec.msgpack.decode(bytes.fromhex(lifeline.readline().decode()), type=Launch)
    configure_logging(launch.settings.config.log_level)
    shutdown = Shutdown(Path(launch.runtime_dir))
    try:
        try:
            with naming_plugins(plugins := Plugins(launch.settings)):
                serve(launch, shutdown, plugins)
        except RankLost:
            if shutdown.stopping:
                raise Stop from None
            time.sleep(1)  # The link to that rank is about to stop us with a better reason.
            raise
        finally:
            shutdown.interruptible, shutdown.stopping = False, True
    except Stop:
        pass
    except (ConfigError, EngineError, RankLost) as error:
        shutdown.record_failure(str(error))
    except BaseException as error:
        if not shutdown.interrupted:
            logger.exception("The engine failed")
            shutdown.record_failure(describe(error))
    shutdown.finish()


if __name__ == "__main__":
    main()
