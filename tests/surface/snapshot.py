"""The public surface, with one promise to a line: a line that goes is a breaking change."""

import argparse
import ast
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import msgspec

from hookspecs import Config, Options
from host.cli import COMMANDS, claimed
from host.common.options import flag, options_of
from surface.source import (
    ROOT,
    Definition,
    callables,
    exports,
    nodes,
    own_sources,
    plugin_api,
    projects,
)

PATH = Path(__file__).with_name("snapshot.txt")
DOCUMENTED_MODULES = ["hookhost_worker_ext.sender"]
HTTP_METHODS = ("get", "post", "put", "patch", "delete")
METRIC_KINDS = ("counter", "gauge", "histogram")


def plugin_options(pattern: str = "plugins/*") -> dict[Path, type[Options]]:
    return {
        folder: resolve_name(target).Options
        for folder, project in projects(pattern).items()
        for target in project["entry-points"]["host.plugins"].values()
    }


def render() -> str:
    plugins = projects("plugins/*")
    # To users, what a bundled plugin serves is the host's.
    sources = [("host", at) for at in own_sources()] + [(f.name, f / "src") for f in plugins]
    options = {"host serve": Config}
    options |= {f"host serve --plugins {f.name}": kind for f, kind in plugin_options().items()}
    commands = {
        f"host {name}": partial(import_module(f"host.cli.{name}").run, ["--help"])
        for name in COMMANDS
    }
    for claim in projects(".")[ROOT]["entry-points"]["host.claims"]:
        if claim.startswith("command."):
            name = claim.removeprefix("command.")
            commands[f"host {name}"] = partial(claimed.run, name, ["--help"])
    for project in plugins.values():
        commands |= {name: resolve_name(main) for name, main in project.get("scripts", {}).items()}
    python = [(module, found) for module, _, found in plugin_api()]
    python += [("host", found) for found in exports("host").values()]
    python += [(module, callables(module)) for module in DOCUMENTED_MODULES]

    sections = {
        "Python": [line for at, found in python for one in found for line in python_lines(at, one)],
        "Commands": [line for name, main in commands.items() for line in _command(name, main)],
        "Options": [line for name, kind in options.items() for line in _options(name, kind)],
        "Routes": [f"{name}: {line}" for name, at in sources for line in routes(at)],
        "Metrics": [f"{name}: {line}" for name, at in sources for line in _metrics(at)],
    }
    return "# Written by `make surface`.\n" + "".join(
        "\n".join(["", f"# {title}", *sorted(set(lines)), ""]) for title, lines in sections.items()
    )


def python_lines(scope: str, definition: Definition) -> Iterator[str]:
    if definition.name == "API_VERSION":  # A higher minor version keeps the lower ones' promises.
        major, minor = ast.literal_eval(definition.node.value)
        yield from (f"{scope}: API_VERSION = {major, earlier}" for earlier in range(minor + 1))
        return
    signature = definition.signature
    members = definition.members
    fields = [one for one in members if isinstance(one.node, ast.AnnAssign)]
    if any(word in signature for word in ("(Struct", "(NamedTuple", "@dataclass")):
        # A new required field breaks callers, and so does a field in a new position.
        required = [one.name for one in fields if one.node.value is None]
        signature += f" requires ({', '.join(required)})"
        for number, one in enumerate(fields if "kw_only" not in signature else ()):
            yield f"{scope}.{definition.name}: argument {number} is {one.name}"
    yield f"{scope}: {signature}"
    if definition.name != "Config":  # Its fields are listed as options, without their help.
        for member in members:
            yield from python_lines(f"{scope}.{definition.name}", member)


def _command(name: str, main: Callable[[], None]) -> Iterator[str]:
    class Found(BaseException):
        pass

    def stop(parser):
        raise Found(parser)

    try:
        with (
            mock.patch.object(argparse.ArgumentParser, "print_help", stop),
            mock.patch("sys.argv", [name, "--help"]),
        ):
            main()
    except Found as found:
        [parser] = found.args
    yield name
    for action in parser._actions:
        if action.default is argparse.SUPPRESS:
            continue  # It is --help, or is listed among the options.
        default = "" if action.default is None else f" = {action.default}"
        required = " (required)" if action.required and action.option_strings else ""
        for word in action.option_strings or [action.metavar or action.dest.upper()]:
            yield f"{name} {word}{default}{required}"
            yield from (f"{name} {word} takes {one!r}" for one in action.choices or ())


def _options(command: str, kind: type[Options]) -> Iterator[str]:
    for option in options_of(kind).values():
        name = f"{command} {flag(option.name)}"
        yield f"{name} = {option.default!r}{', changes results' * option.changes_results}"
        yield from (f"{name} takes {choice!r}" for choice in option.choices)
        for member in option.members:
            if not isinstance(member, msgspec.inspect.LiteralType):
                limits = ("gt", "ge", "lt", "le", "min_length", "max_length", "pattern")
                bounds = [f"{n}={v}" for n in limits if (v := getattr(member, n, None)) is not None]
                what = getattr(member, "cls", type(member)).__name__.removesuffix("Type").lower()
                yield " ".join([name, "takes", what.removeprefix("var"), *bounds])


def _calls(folder: Path, names: tuple[str, ...]) -> Iterator[tuple[str, ast.Call]]:
    for node in nodes(folder):
        if isinstance(node, ast.Call) and (name := ast.unparse(node.func)).split(".")[-1] in names:
            yield name, node


def routes(folder: Path) -> Iterator[str]:
    for name, call in _calls(folder, HTTP_METHODS):
        if name.startswith("router."):
            yield f"{name.removeprefix('router.').upper()} {ast.literal_eval(call.args[0])}"


def _metrics(folder: Path) -> Iterator[str]:
    for name, call in _calls(folder, METRIC_KINDS):
        kind = name.split(".")[-1]
        labels = call.args[3 if kind == "histogram" else 2 :]
        labels += [keyword.value for keyword in call.keywords if keyword.arg == "labels"]
        shown = "".join(f"{{{','.join(ast.literal_eval(one))}}}" for one in labels)
        yield f"{kind} {ast.literal_eval(call.args[0])}{'_total' * (kind == 'counter')}{shown}"


def _widens(old: str, new: str) -> bool:
    """Whether `new` is the same function, with the same parameters and more optional ones."""
    if "def " not in old or old.partition("(")[0] != new.partition("(")[0]:
        return False
    before, after = (
        ast.parse(f"def f({line.partition('(')[2]}: ...").body[0] for line in (old, new)
    )
    was, now = _parameters(before.args), _parameters(after.args)
    same_result = old.partition(" -> ")[2] == new.partition(" -> ")[2]
    return same_result and was <= now and all(default for *_, default in now - was)


def _parameters(args: ast.arguments) -> set[tuple[object, ...]]:
    """Each one's name, its position, whether a keyword can give it, and its default."""
    ordered = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(ordered) - len(args.defaults)) + args.defaults + args.kw_defaults
    return {
        (one.arg, at if one in ordered else None, one in args.posonlyargs, d and ast.unparse(d))
        for at, (one, d) in enumerate(zip([*ordered, *args.kwonlyargs], defaults, strict=True))
    } | {(star, "any") for star, one in {"*": args.vararg, "**": args.kwarg}.items() if one}


def judge(recorded: str, current: str) -> str | None:
    """What is wrong, if anything."""
    old, new = set(recorded.splitlines()), set(current.splitlines())
    lines = [f"- {line}" for line in sorted(old - new)] + [
        f"+ {line}" for line in sorted(new - old)
    ]
    if any(not any(_widens(line, other) for other in new - old) for line in old - new):
        advice = (
            "This is a BREAKING change: something public was removed or changed. Keep the old "
            "form, or run `make surface` and, for hookspecs, raise API_VERSION's major number."
        )
    elif new - old:
        advice = "The public surface has grown. Record that with `make surface`."
    else:
        return None
    return "\n".join([advice, *lines])
