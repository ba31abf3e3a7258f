"""`host serve`."""

import argparse
import logging
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from hookspecs import ConfigError, EngineError
from hookspecs.command import Parser
from host.api.listener import bind
from host.cli.config_file import ConfigFile, read_config_file
from host.cli.flags import add_flag, parse_flag
from host.cli.plugins import owner_of
from host.cli.values import key_from_environment
from host.common.logs import configure_logging
from host.common.options import LISTS, Option, flag, options_of, split_list
from host.common.vllm_options import SHORT_FLAGS, advise
from host.plugins.discovery import host_options, load_plugins
from host.plugins.settings import Settings, build_settings
from host.runtime.launcher import Launcher

logger = logging.getLogger(__name__)


def parse_settings(argv: list[str], more_flags: Iterable[str] = ()) -> Settings:
    """Flags win over the file. The plugins are read first, since they bring flags of their own.

    `more_flags` are those of another command, which has taken them out of `argv`.
    """
    first = Parser("host serve", add_help=False)
    first.add_argument("--config", type=Path, metavar="FILE.toml", help="Read options from a file.")
    first.add_argument(
        "--plugins", action="append", metavar="A,B", help="Plugins to load, the outermost first."
    )
    early, _ = first.parse_known_args(argv)
    file = read_config_file(early.config) if early.config else ConfigFile()
    plugins = load_plugins(split_list(",".join(early.plugins or file.plugins)))
    from_file = file.values(plugins)

    description = "Serve a model over OpenAI's API. With --plugins, --help shows their flags too."
    parser = Parser("host serve", description, parents=[first], usage="%(prog)s [MODEL] [FLAGS]")
    parser.add_argument("named", nargs="?", metavar="MODEL", help="The same as --model.")
    groups: list[tuple[argparse._ActionsContainer, dict[str, Option]]] = [
        (parser, host_options(plugins)),
        *(
            (parser.add_argument_group(f"plugin {p.name}"), options_of(p.cls.Options))
            for p in plugins
        ),
    ]
    options: dict[str, Option] = {}
    for group, own in groups:
        options |= own
        for option in own.values():
            short = SHORT_FLAGS.get(option.name)
            add_flag(group, option, *([short] if short else []))

    arguments, unknown = parser.parse_known_args(
        _with_pairs_joined([_with_dashes(word, parser) for word in argv], options)
    )
    flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    if advice := advise(flags):
        raise ConfigError(advice)
    if flags and (owner := owner_of(flags[0])):
        advice = f"it is a flag of plugin {owner}, so add --plugins {owner}"
        raise ConfigError(f"unknown argument {flags[0]}; {advice}")
    parser.refuse(unknown, more_flags, "a plugin flag needs its --plugins")
    given = {n: parse_flag(options[n], text) for n, text in vars(arguments).items() if n in options}
    if (named := arguments.named) is not None and given.setdefault("model", named) != named:
        raise ConfigError(f"two models are given: {named} and {given['model']}")
    from_environment = {"api_key": key} if (key := key_from_environment()) else {}
    return build_settings(from_environment | from_file | given, plugins)


def _with_dashes(word: str, parser: Parser) -> str:
    """vLLM takes `--max_model_len` too."""
    name, equals, value = word.partition("=")
    return dashed + equals + value if (dashed := name.replace("_", "-")) in parser.flags else word


def _with_pairs_joined(argv: list[str], options: Mapping[str, Option]) -> list[str]:
    """vLLM takes a list of pairs as `--flag a=1 b=2`."""
    lists = {flag(name) for name, option in options.items() if option.takes_only(*LISTS)}
    words: list[str] = []
    for word in argv:
        if words[1:] and words[-2] in lists and "=" in words[-1] and "=" in word and word[0] != "-":
            words[-1] += f",{word}"
        else:
            words.append(word)
    return words


@contextmanager
def _launched(settings: Settings) -> Iterator[Launcher]:
    with closing(Launcher(settings)) as launcher:
        yield launcher
    if launcher.ranks and (failure := launcher.ranks.cleanup_failure):
        raise EngineError(f"the shutdown failed: {failure}")


def lend_ranks(settings: Settings) -> None:
    """On the machines after the first, run ranks until the server stops."""
    config = settings.config
    logger.info("Joining the server at %s:%s", config.master_addr, config.master_port)
    with _launched(settings) as launcher, suppress(KeyboardInterrupt):
        if not launcher.ranks:
            raise ConfigError("--node-rank needs the built-in engine")
        if failure := launcher.ranks.ended.result():
            raise EngineError(f"the engine stopped: {failure}")


def run(argv: list[str]) -> None:
    settings = parse_settings(argv)
    configure_logging(settings.config.log_level)
    # Until the server installs its own signal handlers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if settings.config.node_rank:
        lend_ranks(settings)
        return
    with bind(settings.config) as listener, _launched(settings) as launcher:
        # These imports take a while, and the engine is loading meanwhile.
        import uvloop

        from host.api.server import serve

        uvloop.run(serve(launcher, listener))
