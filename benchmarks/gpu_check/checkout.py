"""Makes this checkout look installed, since a borrowed GPU machine may have no package index."""

import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def register(folder):
    """Write hookhost's metadata to `folder`, and put the bundled plugins on the path."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project = settings["project"]
    (info := Path(folder, f"hookhost-{project['version']}.dist-info")).mkdir()
    (info / "METADATA").write_text(f"Name: hookhost\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
            for group, entries in project["entry-points"].items()
        )
    )
    roots = settings["tool"]["setuptools"]["packages"]["find"]["where"]
    sys.path[:0] = [folder, *(str(ROOT / root) for root in roots)]
