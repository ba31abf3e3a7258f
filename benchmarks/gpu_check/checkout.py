"""Makes this checkout look installed, since a borrowed GPU machine may have no package index."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLUGINS = "kv_nixl", "ple_offload", "quantized", "worker_ext"


def register(folder):
    """Write the metadata of hookhost and `PLUGINS` to `folder`. Returns what to put on the path."""
    paths = [folder]
    for root in ROOT, *(ROOT / "plugins" / name for name in PLUGINS):
        settings = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))
        name, version = (settings["project"][key] for key in ("name", "version"))
        (info := Path(folder, f"{name.replace('-', '_')}-{version}.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(
            "".join(
                f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in entries.items())
                for group, entries in settings["project"]["entry-points"].items()
            )
        )
        found = settings["tool"]["setuptools"]["packages"]["find"] if root == ROOT else {}
        paths += [str(root / source) for source in found.get("where", ["src"])]
    return paths
