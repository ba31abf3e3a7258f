"""`hookhost-ple-table`: a table process for all the servers on a machine."""

import argparse
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from hookhost_ple_offload import wire
from hookhost_ple_offload.faults import Fault
from hookhost_ple_offload.options import PleOptions
from hookhost_ple_offload.server import TableServer, shut_down, start_logging
from hookhost_ple_offload.sources import find_tables
from hookspecs import ConfigError

logger = logging.getLogger(__name__)


def _folder(model: str, revision: str | None) -> Path:
    if (path := Path(model).expanduser()).is_dir():
        return path.absolute()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, local_files_only=True))
    except (OSError, ValueError):
        raise ConfigError(f"{model} is not a folder, nor a model in the hub's cache") from None


def _require_free(path: Path) -> None:
    """ZMQ would replace whatever is there."""
    if path.exists() and not path.is_socket():
        raise ConfigError(f"{path} exists, and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.connect(str(path))
        raise ConfigError(f"another process listens on {path}")


def _remove_after_death(path: Path) -> None:
    """Leave a small process behind that removes the socket, so that even SIGKILL leaves none."""
    reader, writer = os.pipe()
    if os.fork():
        os.close(reader)
        return
    os.close(writer)
    os.setsid()
    os.read(reader, 1)
    with suppress(ConfigError):  # A successor is there already.
        _require_free(path)
        path.unlink(missing_ok=True)
    os._exit(0)


def serve(model: str, path: Path, options: PleOptions, revision: str | None = None) -> None:
    sources = find_tables(_folder(model, revision))
    _require_free(path)
    _remove_after_death(path)
    os.umask(0o077)
    fault = Fault.parse(options.ple_fault)
    setup = wire.Setup(str(path), options.ple_storage or "ram", options.cache_bytes, fault)
    server = TableServer(setup, loads_on_demand=False)
    for source in sources:
        server.load(source)
    _require_free(path)
    try:
        server.run(lambda: logger.info("Serving the tables of %s at %s", model, path))
    except KeyboardInterrupt:
        path.unlink(missing_ok=True)
    try:
        shut_down(fault)
    except Exception as error:
        sys.exit(f"error: phase shutdown: {error}")


def main() -> None:
    parser = argparse.ArgumentParser("hookhost-ple-table", description=__doc__)
    parser.add_argument("model", help="A folder, or a model in the hub's cache.")
    parser.add_argument("--revision", help="The same as the servers'.")
    parser.add_argument("--ple-socket", type=Path, required=True, metavar="PATH")
    parser.add_argument("--ple-storage", choices=["ram", "disk"], help="Default: ram.")
    parser.add_argument("--ple-cache-mb", type=int, metavar="MB", help="On disk, rows to keep.")
    parser.add_argument("--ple-fault", help="For tests.")
    given = vars(parser.parse_args())
    model, path = given.pop("model"), given.pop("ple_socket").expanduser().absolute()
    revision = given.pop("revision")
    start_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            serve(model, path, msgspec.convert(given, PleOptions), revision)
    except (ConfigError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
