"""Prints what `make serve` must install beside the host, for these arguments and this machine."""

import shutil
import sys
import tomllib
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


def _has_claims(folder: Path) -> bool:
    project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]
    return "host.claims" in project["entry-points"]


def needs(argv: Sequence[str], has_gpu: bool) -> list[str]:
    """It passes over mistakes in the arguments, which `host serve` then explains."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--plugins", action="append", nargs="?", const="")
    for flag in "--config", "--device", "--ops":
        parser.add_argument(flag, nargs="?")
    given = {name: value for name, value in vars(parser.parse_known_args(argv)[0]).items() if value}
    settings: dict[str, Any] = {}
    with suppress(KeyError, OSError, ValueError):
        settings = tomllib.loads(Path(given["config"]).read_text("utf-8-sig"))
    settings |= given

    plugins = settings.get("plugins")
    listed = ",".join(map(str, plugins)) if isinstance(plugins, list | dict) else str(plugins)
    names = {name.strip().replace("-", "_") for name in listed.split(",")}
    patterns = "plugins/*/pyproject.toml", "examples/plugins/*/pyproject.toml"
    folders = [file.parent for pattern in patterns for file in sorted(ROOT.glob(pattern))]
    # Only the host can tell what kind a model is, so the plugins that claim one always come.
    wanted = [one for one in folders if one.name in names or _has_claims(one)]
    targets = [str(folder.relative_to(ROOT)) for folder in wanted]
    ops, device = settings.get("ops", "auto"), settings.get("device", "auto")
    if ops == "triton" or (has_gpu and ops == "auto" and device != "cpu"):
        targets.append("triton")
    return targets


if __name__ == "__main__":
    gpu = bool(shutil.which("nvidia-smi")) or Path("/dev/nvidiactl").exists()
    print(*needs(sys.argv[1:], gpu))
