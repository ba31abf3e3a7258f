"""Installs what the comparisons need, and then runs them where only loopback can be reached."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from host.cli.values import positive_int
from host.common.model_source import find_model
from peers.comparisons import COMPARISONS
from peers.engines import Setting

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser("make peers", description=f"Times engines on {MODEL}.")
    add = parser.add_argument
    add("names", nargs="*", metavar="COMPARISON", help=f"Default: {' '.join(COMPARISONS)}.")
    add("--rounds", type=positive_int, default=3, help="Default: %(default)s.")
    folder = Path.home() / ".cache/hookhost/peers"
    add("--folder", type=Path, default=folder, help="For the builds. Default: %(default)s.")
    args = parser.parse_args()
    if unknown := set(names := args.names or [*COMPARISONS]) - {*COMPARISONS}:
        parser.error(f"there is no comparison {min(unknown)}; choose from {', '.join(COMPARISONS)}")

    args.folder.mkdir(parents=True, exist_ok=True)
    setting = Setting(args.folder.resolve(), find_model(MODEL))
    for name in names:
        for engine in COMPARISONS[name].engines.values():
            engine.install(setting)
    subprocess.run("lscpu | grep -E '^(Model|CPU family|CPU\\(s\\))'", shell=True, check=True)
    # vLLM and OpenVINO listen on every interface, or send usage statistics.
    isolated = "unshare", "--net", "--map-root-user", sys.executable, "-m", "peers.comparisons"
    arguments = map(str, (setting.folder, setting.model, args.rounds, *names))
    os.execvpe("unshare", [*isolated, *arguments], os.environ | {"HF_HUB_OFFLINE": "1"})


try:
    main()
except (subprocess.CalledProcessError, FileNotFoundError) as error:
    sys.exit(f"error: {error}")
