"""The `host` command, run to its end."""

import subprocess
import sys
from typing import Any

from hookspecs.testing.server import PATIENCE_SECONDS


def run_host(*arguments: object, **settings: Any) -> subprocess.CompletedProcess[str]:
    """Keywords go to `subprocess.run`."""
    command = [sys.executable, "-m", "host", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, **settings
    )


def only_error(result: subprocess.CompletedProcess[str]) -> str:
    """The one line that a failed command printed."""
    assert result.returncode != 0, "the command succeeded"
    lines = result.stderr.splitlines()
    assert len(lines) == 1 and lines[0].startswith("error: "), result.stderr
    return lines[0]
