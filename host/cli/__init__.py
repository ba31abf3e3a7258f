"""The `host` command. Each of its own subcommands is a module with `run(argv)`, imported on use."""

import sys
from importlib import import_module
from importlib.metadata import version

from hookspecs import ConfigError, EngineError
from hookspecs.command import Parser
from host.cli import claimed
from host.common.logs import configure_logging

COMMANDS = {
    "serve": "Serve a model over OpenAI's API",
    "chat": "Chat with a running server",
    "plugins": "List the installed plugins",
    "bench": "Measure OpenAI-compatible servers",
    "simulate": "Compare scheduling policies without a model",
}


def _choose(word: str) -> str:
    """Of the host's commands and the plugins'. Those are imported only to describe them."""
    parser = Parser("host", "An LLM inference server that is extended with pip packages.")
    parser.add_argument("--version", action="version", version=f"hookhost {version('hookhost')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    for name, plugin in claimed.claimed_commands().items():
        if name not in COMMANDS:
            summary = claimed.summary(plugin) if word in ("-h", "--help") else ""
            commands.add_parser(name, help=summary.replace("%", "%%"))
    return str(parser.parse([word]).command)


def main() -> None:
    configure_logging()
    word, *argv = sys.argv[1:] or ["--help"]
    try:
        if word in COMMANDS:
            import_module(f"host.cli.{word}").run(argv)
        else:
            sys.exit(claimed.run(_choose(word), argv))
    except (ConfigError, EngineError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)
