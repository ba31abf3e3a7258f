"""Checks a model before its download. That needs torch, so it has a process of its own."""

import logging
import os
import subprocess
import sys
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from hookspecs import ConfigError
from hookspecs.metrics import Registry
from host.common.logs import configure_logging
from host.plugins.manager import Plugins, Services
from host.plugins.settings import Settings

logger = logging.getLogger(__name__)

REFUSAL_FILE = "refusal"


class Order(msgspec.Struct):
    settings: Settings
    model_dir: str
    tensors: list[str]
    scratch: str


def run_preflight(
    settings: Settings, folder: Path, tensors: Collection[str], runtime_dir: Path
) -> None:
    """A check that breaks down refuses nothing: the real start then has the last word."""
    with TemporaryDirectory(dir=runtime_dir) as scratch:
        subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=msgspec.msgpack.encode(Order(settings, str(folder), [*tensors], scratch)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # The terminal's signals are for the parent, which kills it.
            check=False,
        )
        if (refusal := Path(scratch, REFUSAL_FILE)).exists():
            raise ConfigError(refusal.read_text("utf-8"))


def check(order: Order) -> None:
    from host.worker.preflight import check_model

    config = order.settings.config
    with ExitStack() as stack:
        services = Services(
            config,
            Plugins(order.settings),
            Registry(config.metrics_prefix),
            Path(order.scratch),
            logger.error,
            lambda _, cleanup: stack.callback(cleanup),
        )
        check_model(services, Path(order.model_dir), order.tensors)


def main() -> None:
    order = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Order)
    configure_logging(order.settings.config.log_level)
    try:
        check(order)
    except ConfigError as error:
        Path(order.scratch, REFUSAL_FILE).write_text(str(error), "utf-8")


if __name__ == "__main__":
    main()
