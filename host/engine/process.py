"""The engine's process, as `RankProcesses` starts it."""

import gc
import logging
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
from prometheus_client import disable_created_metrics

from hookspecs import ConfigError
from hookspecs.metrics import Registry
from host.engine.core import Core
from host.engine.lifetime import Lifetime, Stop
from host.engine.messages import Launch, Ready
from host.engine.service import Service
from host.logs import configure_logging
from host.plugins import Plugins, Services
from host.validation import describe

logger = logging.getLogger("host.engine")


def serve(launch: Launch, lifetime: Lifetime, teardown: ExitStack) -> None:
    from host.worker.worker import Worker  # torch takes seconds to import: be stoppable first.

    config, plugins = launch.settings.config, Plugins(launch.settings)
    metrics, folder = Registry(config.metrics_prefix), Path(launch.runtime_dir)
    worker = Worker(
        Services(config, plugins, metrics, folder, lifetime.fail, teardown), Path(launch.model_dir)
    )
    core = Core(worker.config, worker.layout, worker.run, time.monotonic, metrics)
    service = Service(
        core, Services(worker.config, plugins, metrics, folder, lifetime.fail, teardown)
    )
    gc.freeze()
    gc.enable()
    config = worker.config
    summary = (
        f"ops {worker.backend}, {config.dtype}, {config.threads} threads, "
        f"a context of {config.max_model_len}, KV for {config.kv_cache_tokens} tokens"
    )
    service.run(Ready(config, worker.vocab_size, worker.backend, summary))


def main() -> None:
    gc.disable()  # Start-up makes many objects, and little garbage.
    configure_logging()
    disable_created_metrics()
    launch = msgspec.msgpack.decode(bytes.fromhex(sys.stdin.readline()), type=Launch)
    lifetime = Lifetime(Path(launch.runtime_dir))
    with ExitStack() as teardown:
        try:
            try:
                serve(launch, lifetime, teardown)
            finally:
                lifetime.begin_teardown()
        except Stop:
            pass
        except ConfigError as error:
            lifetime.record_failure(str(error))
        except BaseException as error:
            logger.exception("The engine failed")
            lifetime.record_failure(describe(error))
    sys.stdout.flush()
    lifetime.exit()


if __name__ == "__main__":
    main()
