"""The manual's reference page, from the docstrings of `hookspecs`."""

import ast
from collections.abc import Iterator
from textwrap import indent

from hookspecs import Config
from host.common.options import flag, options_of
from surface.snapshot import plugin_options
from surface.source import ROOT, Definition, parse, plugin_api

PATH = ROOT / "docs" / "reference.md"
INTRODUCTION = """\
# Plugin API reference

`make surface` writes this page from the code. [Writing a plugin](plugins.md) gives the overview,
and the [tutorial](tutorial.md) covers `hookspecs.testing`."""


def render() -> str:
    modules = [entry for entry in plugin_api() if not entry[1].startswith("hookspecs.testing")]
    modules.sort(key=lambda entry: entry[1] != "hookspecs.hooks")
    contents = ", ".join(f"[{home}](#{home.replace('.', '')})" for _, home, _ in modules)
    parts = [INTRODUCTION, f"{contents}."]
    for public, home, found in modules:
        link = f"[Source](../{home.replace('.', '/')}.py)."
        if home != "hookspecs.hooks":
            link += f" Import from `{public}`."
        parts += [f"## {home}", ast.get_docstring(parse(home)), link]
        for definition in found:
            parts += _entry(definition)
    return "\n\n".join(filter(None, [*parts, *_deciding_options()])) + "\n"


def _entry(definition: Definition) -> Iterator[str]:
    yield f"### {definition.name}"
    yield f"```\n{definition.signature}\n```"  # With a language named, ruff would reformat it.
    yield definition.doc
    if definition.name == "Config":
        yield "Each [option of `host serve`](serving.md#options) is a field."
    else:
        yield "\n".join(
            f"- `{member.signature}`" + (f"\n\n{indent(member.doc, '  ')}" if member.doc else "")
            for member in definition.members
        )


def _deciding_options() -> Iterator[str]:
    yield "## Options that change results"
    yield "They are part of the fingerprint. On the native kernels, no other changes any output."
    owners = {"the host": Config} | {folder.name: kind for folder, kind in plugin_options().items()}
    rows = ["| Of | Options |", "|---|---|"]
    for owner, kind in owners.items():
        if flags := [f"`{flag(n)}`" for n, one in options_of(kind).items() if one.changes_results]:
            rows.append(f"| {owner} | {', '.join(flags)} |")
    yield "\n".join(rows)
