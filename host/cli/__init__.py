"""The `host` command. Each subcommand is a module with `run(argv)`, imported only when it runs."""

import sys
from importlib import import_module
from importlib.metadata import version

from hookspecs import ConfigError, EngineError
from host.cli.parser import Parser
from host.common.logs import configure_logging

COMMANDS = {
    "serve": "Serve a model over OpenAI's API",
    "chat": "Chat with a running server",
    "plugins": "List the installed plugins",
    "new-plugin": "Write a new plugin's package",
    "bench": "Measure OpenAI-compatible servers",
    "simulate": "Compare scheduling policies without a model",
}


def main() -> None:
    parser = Parser("host", "An LLM inference server that is extended with pip packages.")
    parser.add_argument("--version", action="version", version=f"hookhost {version('hookhost')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    configure_logging()
    try:
        command = parser.parse(sys.argv[1:2] or ["--help"]).command
        import_module(f"host.cli.{command.replace('-', '_')}").run(sys.argv[2:])
    except (ConfigError, EngineError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)
