"""The server's socket. It is bound before the model loads, so that a busy port shows at once."""

import ipaddress
import socket

from hookspecs import Config, ConfigError

STALL_SECONDS = 120
"""A client loses its connection if it reads nothing, or stops within its body, for this long."""


def bind(config: Config) -> socket.socket:
    try:
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4, where a name has both.
        if config.admin and not config.api_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"--admin on {config.host} needs --api-key; only loopback may go without"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _refusal(config, error) from None
    return listener


def listen(listener: socket.socket, config: Config) -> str:
    """Begin to accept connections, and return the server's URL."""
    try:
        listener.listen()
    except OSError as error:  # Another server was loading on the same port, and was quicker.
        raise _refusal(config, error) from None
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _refusal(config: Config, error: Exception) -> ConfigError:
    reason = getattr(error, "strerror", error)
    return ConfigError(
        f"cannot listen on {config.host}:{config.port}: {reason}; choose another --host or --port"
    )
