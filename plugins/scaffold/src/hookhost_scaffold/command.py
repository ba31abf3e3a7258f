"""Writes a package from one of the templates."""

import re
import shlex
import shutil
from contextlib import suppress
from importlib.metadata import distributions
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from hookspecs import ConfigError
from hookspecs.command import Parser


class Kind(NamedTuple):
    cls: str
    """The class in its template."""
    claim: str = ""
    usage: str = "host serve --plugins my_plugin"


KINDS = {
    "scheduler": Kind("ShortestFirst"),
    "kv-connector": Kind("PromptStore"),
    "worker": Kind("MemoryWatch"),
    "generate": Kind("ReplyCap"),
    "model": Kind("Family", "model_type.granite", "host serve FOLDER"),
    "logits": Kind("NoRepeat"),
    "chat-format": Kind("InvokeFormat", usage="host serve FOLDER --plugins my_plugin"),
    "drafter": Kind("PromptLookup"),
    "pooler": Kind("MeanPooling"),
    "route": Kind("Summarize"),
    "middleware": Kind("RateLimit"),
    "command": Kind("ListModels", "command.my_plugin", "host my_plugin"),
}
PLACEHOLDER = "my_plugin"
GROUP = "host.plugins"

PYPROJECT = """\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "{project}"
version = "0.1.0"
description = "{summary}"
readme = "README.md"
requires-python = ">=3.11"
# Leave hookhost out: it is on no package index, so pip would fetch whatever has its name.
# The class's `requires_api` says which hosts it fits.
dependencies = []

[project.entry-points."host.plugins"]
{name} = "{module}:{cls}"
"""
CLAIMS = """
# The host loads the plugin by itself where this name matches.
[project.entry-points."host.claims"]
"{claim}" = "{module}:{cls}"
"""
README = """\
# {name}

{summary}

In an environment that has hookhost and pytest:

```sh
pip install -e .
pytest
{usage}
```

`host plugins` lists its hooks and its flags.
"""
IGNORED = "__pycache__/\n*.egg-info/\n.pytest_cache/\nbuild/\ndist/\n"


def run(argv: list[str]) -> None:
    parser = Parser("host new-plugin", "Write a small working plugin, with its tests, to ./NAME.")
    parser.add_argument("folder", type=Path, metavar="NAME", help="Its name, or a path to it.")
    parser.add_argument("--kind", required=True, choices=KINDS, help="What it extends.")
    arguments = parser.parse(argv)
    folder = arguments.folder
    name = _plugin_name(folder.name)
    _write(folder, _render(name, arguments.kind))
    print(f"Wrote the plugin {name} to {folder}. Next:\n")
    print(f"  cd {shlex.quote(str(folder))}\n  pip install -e .\n  pytest")
    print(f"  {KINDS[arguments.kind].usage.replace(PLACEHOLDER, name)}")


def _plugin_name(given: str) -> str:
    """It begins the names of a module, options and metrics, so any keyword will do."""
    name = given.strip().replace("-", "_").lower().removeprefix("hookhost_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise ConfigError(
            f"{given!r} cannot name a plugin; use words of ASCII letters and digits, "
            "joined by - or _, and begin with a letter"
        )
    if owner := _provider(name):
        raise ConfigError(f"{owner} already provides a plugin {name}; choose another name")
    if (spec := find_spec(f"hookhost_{name}")) and spec.origin:
        raise ConfigError(f"the module {spec.name} exists, at {spec.origin}; choose another name")
    return name


def _provider(name: str) -> str | None:
    for one in distributions():
        with suppress(OSError, KeyError, TypeError, ValueError):  # Its metadata is malformed.
            if name in {e.name.replace("-", "_") for e in one.entry_points.select(group=GROUP)}:
                return f"{one.name} {one.version}"
    return None


def _render(name: str, kind: str) -> dict[str, str]:
    template = files("hookhost_scaffold.templates") / kind.replace("-", "_")
    texts = {
        file.name: file.read_text("utf-8").replace(PLACEHOLDER, name)
        for file in template.iterdir()
        if file.name.endswith(".py")
    }
    tests = texts.pop("tests.py")
    module = f"hookhost_{name}"
    fields = {
        "name": name,
        "module": module,
        "project": module.replace("_", "-"),
        **{key: text.replace(PLACEHOLDER, name) for key, text in KINDS[kind]._asdict().items()},
        "summary": texts["__init__.py"].split('"""')[1],
    }
    return {
        "pyproject.toml": (PYPROJECT + CLAIMS if fields["claim"] else PYPROJECT).format(**fields),
        "README.md": README.format(**fields),
        ".gitignore": IGNORED,
        **{f"src/{module}/{file}": text for file, text in texts.items()},
        f"tests/test_{name}.py": tests,
    }


def _write(folder: Path, texts: dict[str, str]) -> None:
    try:
        folder.mkdir(parents=True)
    except FileExistsError as error:
        raise ConfigError(f"{error.filename} exists already; choose another name") from None
    except OSError as error:
        raise ConfigError(f"cannot create {folder}: {error.strerror}") from None
    try:
        for path, text in texts.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, "utf-8")
    except OSError as error:
        shutil.rmtree(folder)
        raise ConfigError(f"cannot write {folder}: {error.strerror}") from None
