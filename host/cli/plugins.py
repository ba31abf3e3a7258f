"""`host plugins`."""

import os
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import get_context
from typing import Any, TypeVar

import msgspec

from hookspecs import ConfigError
from hookspecs.command import Parser
from host.common.keys import normalize
from host.common.options import flag, options_of
from host.plugins.claims import installed_claims
from host.plugins.discovery import distribution, installed_plugins, is_bundled, load_plugins, scan

T = TypeVar("T")

IMPORT_SECONDS, HINT_SECONDS = 60, 10


def _describe(name: str) -> dict[str, Any]:
    try:
        [plugin] = load_plugins([name])
    except ConfigError as error:
        return {"error": str(error)}
    options = [
        {
            "name": option.name,
            "flag": flag(option.name),
            "default": msgspec.to_builtins(option.default, enc_hook=str),
            "help": option.help,
            "changes_results": option.changes_results,
        }
        for option in options_of(plugin.cls.Options).values()
    ]
    return {
        "error": None,
        "summary": plugin.summary,
        "requires_api": plugin.cls.requires_api,
        "hooks": plugin.hooks,
        "options": options,
    }


def _apart(work: Callable[[], T], seconds: float) -> T:
    """In a process of its own, since an import can crash (`EOFError`), hang, or print."""
    context = get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def answer() -> None:
        os.dup2(2, 1)
        writer.send(work())

    process = context.Process(target=answer)
    process.start()
    writer.close()
    try:
        if not reader.poll(seconds):
            raise TimeoutError
        result: T = reader.recv()
        return result
    finally:
        process.kill()
        process.join()
        reader.close()


def _describe_apart(name: str) -> dict[str, Any]:
    try:
        return _apart(lambda: _describe(name), IMPORT_SECONDS)
    except TimeoutError:
        return {"error": f"plugin {name} was still being imported after {IMPORT_SECONDS} s"}
    except EOFError:
        return {"error": f"plugin {name} ended the process that imported it"}


def owner_of(word: str) -> str | None:
    """The installed plugin that has this flag or key, for the message that refuses it."""
    wanted = normalize(word.lstrip("-"))

    def search() -> str | None:
        for output in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
        for name, entries in installed_plugins().items():
            options = [] if all(map(is_bundled, entries)) else _describe(name).get("options", [])
            if {one["name"] for one in options} & {wanted, wanted.removeprefix("no_")}:
                return name
        return None

    with suppress(TimeoutError, EOFError):
        return _apart(search, HINT_SECONDS)
    return None


def run(argv: list[str]) -> None:
    parser = Parser("host plugins", "List the installed plugins, or say why one cannot load.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    as_json = parser.parse(argv).json
    claims = installed_claims()
    plugins = [
        {
            "name": name,
            "distribution": ", ".join(map(distribution, entries)),
            "bundled": all(map(is_bundled, entries)),
            "claims": [claim.name for claim in claims if claim.plugin == name],
            **_describe_apart(name),
        }
        for name, entries in installed_plugins().items()
    ]
    plugins += [{"name": "?", "distribution": own, "error": why} for own, why in scan()[1].items()]
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(plugins)).decode())
        return
    for plugin in plugins:
        print(f"{plugin['name']} ({plugin['distribution']})")
        if plugin["error"]:
            print(f"  cannot load: {plugin['error']}")
            continue
        print(f"  {plugin['summary']}\n  hooks: {', '.join(plugin['hooks'])}")
        if plugin["claims"]:
            print(f"  claims: {', '.join(plugin['claims'])}")
        for option in plugin["options"]:
            print(f"  {option['flag']} (default {option['default']}): {option['help']}")
