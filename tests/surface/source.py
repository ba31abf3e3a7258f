"""Reads definitions from the source, whose spelling no version of Python or a library changes."""

import ast
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHOWN_DECORATORS = ("property", "classmethod", "staticmethod", "dataclass", "pytest.fixture")


@dataclass
class Definition:
    name: str
    node: ast.stmt
    doc: str

    @property
    def members(self) -> list["Definition"]:
        return definitions(self.node) if isinstance(self.node, ast.ClassDef) else []

    @property
    def signature(self) -> str:
        node = self.node
        if isinstance(node, ast.Assign | ast.AnnAssign):
            return ast.unparse(node)
        marks = [ast.unparse(mark) for mark in node.decorator_list]
        shown = "".join(f"@{mark} " for mark in marks if mark.startswith(SHOWN_DECORATORS))
        if isinstance(node, ast.ClassDef):
            bases = ", ".join(map(ast.unparse, [*node.bases, *node.keywords]))
            return f"{shown}class {node.name}({bases})".removesuffix("()")
        kind = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
        result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        return f"{shown}{kind} {node.name}({ast.unparse(node.args)}){result}"


def parse(module: str) -> ast.Module:
    return ast.parse(Path(find_spec(module).origin).read_bytes())


def nodes(folder: Path) -> Iterator[ast.AST]:
    for path in sorted(folder.rglob("*.py")):
        if "templates" not in path.relative_to(folder).parts:  # They become other packages.
            yield from ast.walk(ast.parse(path.read_bytes()))


def definitions(scope: ast.Module | ast.ClassDef) -> list[Definition]:
    """The public ones. A variable's docstring is the string that follows it."""
    found = []
    for node, after in zip(scope.body, [*scope.body[1:], ast.Pass()], strict=False):
        match node:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                doc = ast.get_docstring(ast.Module([after], []))
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                doc = ast.get_docstring(node)
            case _:
                continue
        if not name.startswith("_") or (name.endswith("__") and name != "__all__"):
            found.append(Definition(name, node, doc or ""))
    return found


def callables(module: str) -> list[Definition]:
    found = definitions(parse(module))
    return [one for one in found if not isinstance(one.node, ast.Assign | ast.AnnAssign)]


def _all(module: str) -> list[str]:
    for node in parse(module).body:
        match node:
            case ast.Assign([ast.Name("__all__")], value):
                return ast.literal_eval(value)
    return []


def _listed(module: str) -> list[Definition]:
    return [one for one in definitions(parse(module)) if one.name in _all(module)]


def exports(package: str) -> dict[str, list[Definition]]:
    """What its `__all__` names, by the module that defines it."""
    tree, names = parse(package), _all(package)
    found: dict[str, list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            wanted = [alias.name for alias in node.names if alias.name in names]
            for home, there in _public(node.module).items() if wanted else ():
                if chosen := [one for one in there if one.name in wanted]:
                    found.setdefault(home, []).extend(chosen)
    assert sorted(one.name for there in found.values() for one in there) == sorted(names)
    return found


def _public(module: str) -> dict[str, list[Definition]]:
    is_package = find_spec(module).submodule_search_locations
    return exports(module) if is_package else {module: definitions(parse(module))}


def plugin_api() -> Iterator[tuple[str, str, list[Definition]]]:
    """The module to import from, the one that defines, and the definitions.

    Of a module from which its package exports nothing, all functions and classes are public,
    or else what its own `__all__` lists.
    """
    for init in sorted((ROOT / "hookspecs").rglob("__init__.py"), key=lambda p: len(p.parts)):
        package = ".".join(init.parent.relative_to(ROOT).parts)
        exported = exports(package)
        for path in sorted(init.parent.glob("[!_]*.py")):
            home = f"{package}.{path.stem}"
            if home in exported:
                yield package, home, exported[home]
            else:
                yield home, home, _listed(home) or callables(home)


def projects(pattern: str) -> dict[Path, dict]:
    """The `[project]` table of each folder that matches."""
    files = sorted(ROOT.glob(str(Path(pattern, "pyproject.toml"))))
    return {file.parent: tomllib.loads(file.read_text("utf-8"))["project"] for file in files}


def own_sources() -> list[Path]:
    """The host's, and those of the plugins that are bundled with it."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    roots = settings["tool"]["setuptools"]["packages"]["find"]["where"]
    return [ROOT / "host", *(ROOT / root for root in roots if root != ".")]
