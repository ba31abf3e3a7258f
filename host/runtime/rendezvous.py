"""How the ranks find each other: on a Unix socket, or across machines at `--master-addr`."""

import logging
import socket
import time
from importlib.metadata import version
from pathlib import Path

from hookspecs import ConfigError
from hookspecs.config import EngineConfig
from host.common.options import flag
from host.plugins.manager import Plugins
from host.runtime.links import Goodbye, Hello, Link, Welcome
from host.runtime.messages import RANKS_SOCKET, Launch
from host.runtime.shutdown import Shutdown
from host.worker.orders import PATIENCE_SECONDS, Meeting, Place

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
OF_EACH_MACHINE = {"model", "threads", "node_rank", "master_addr", "master_port"}
HELLO_SECONDS, HELLO_BYTES = 5, 1 << 20


def meet(launch: Launch, shutdown: Shutdown, plugins: Plugins) -> tuple[Place, list[Link]]:
    """Rank 0 gets a link to each other rank, in order, and they get one to it.

    The machines must share their plugins, and the options of those that change results.
    """
    config = launch.settings.config
    if config.tensor_parallel_size == 1:
        return Place(), []
    names = [name for name in EngineConfig.__struct_fields__ if name not in OF_EACH_MACHINE]
    settings = {flag(name): repr(getattr(config, name)) for name in names}
    settings |= {
        "--plugins": ",".join(plugins.shown) or "empty",
        "version": version("hookhost"),
    }
    settings |= {flag(name): repr(value) for name, value in plugins.deciding_options.items()}
    meeting, links = (_join if launch.rank else _host)(launch, shutdown, settings)
    local_ranks = config.tensor_parallel_size // config.nnodes
    return Place(launch.rank, config.tensor_parallel_size, local_ranks, meeting), links


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}; "
            "--master-addr must be an address of the machine with --node-rank 0"
        ) from None


def _host(
    launch: Launch, shutdown: Shutdown, settings: dict[str, str]
) -> tuple[Meeting, list[Link]]:
    config = launch.settings.config
    if config.nnodes == 1:
        path = Path(launch.runtime_dir) / RANKS_SOCKET
        door, address = socket.create_server(str(path), family=socket.AF_UNIX), LOOPBACK
    else:
        door = _listen(config.master_addr, config.master_port)
        address = door.getsockname()[0]
        logger.info("Waiting for the other machines at %s:%s", address, config.master_port)
    store = _listen(address, 0)
    meeting = Meeting(address, store.getsockname()[1], address, store)
    links: dict[int, Link] = {}
    deadline = time.monotonic() + PATIENCE_SECONDS
    with door:
        while missing := sorted({*range(1, config.tensor_parallel_size)} - links.keys()):
            door.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                link = Link(door.accept()[0])
            except TimeoutError:
                raise ConfigError(
                    f"rank {missing[0]} did not join in {PATIENCE_SECONDS} s"
                ) from None
            link.socket.settimeout(HELLO_SECONDS)
            if not isinstance(hello := link.read(HELLO_BYTES), Hello):
                link.close()
                continue
            if problem := _disagreement(hello, settings, missing):
                link.send(Goodbye(problem))
                raise ConfigError(problem)
            link.send(Welcome(meeting.store_port))
            link.watch(hello.rank, shutdown)
            links[hello.rank] = link
    return meeting, [links[rank] for rank in sorted(links)]


def _disagreement(hello: Hello, settings: dict[str, str], missing: list[int]) -> str | None:
    for name in settings | hello.settings:
        ours, theirs = (one.get(name, "left out") for one in (settings, hello.settings))
        if ours != theirs:
            return f"{name} is {ours} on rank 0, but {theirs} on rank {hello.rank}"
    if hello.rank not in missing:
        return f"rank {hello.rank} came twice; give each machine its own --node-rank"
    return None


def _connect(launch: Launch) -> socket.socket:
    config = launch.settings.config
    if config.nnodes > 1:
        return socket.create_connection((config.master_addr, config.master_port), HELLO_SECONDS)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(Path(launch.runtime_dir) / RANKS_SOCKET))
        return connection.dup()


def _join(
    launch: Launch, shutdown: Shutdown, settings: dict[str, str]
) -> tuple[Meeting, list[Link]]:
    config = launch.settings.config
    where = (
        f"rank 0 at {config.master_addr}:{config.master_port}" if config.nnodes > 1 else "rank 0"
    )
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            link = Link(_connect(launch))
            break
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline or isinstance(error, UnicodeError):
                raise ConfigError(f"cannot reach {where}: {error}") from None
            time.sleep(0.1)
    link.socket.settimeout(PATIENCE_SECONDS)
    link.send(Hello(launch.rank, settings))
    match link.read(HELLO_BYTES):
        case Welcome(port):
            remote = config.nnodes > 1
            master = link.socket.getpeername()[0] if remote else LOOPBACK
            own = link.socket.getsockname()[0] if remote else LOOPBACK
            link.watch(0, shutdown)
            return Meeting(master, port, own), [link]
        case Goodbye(str(failure)):
            raise ConfigError(failure)
    raise ConfigError(f"{where} did not answer as a hookhost server")
