"""What every command must do."""

import re
from typing import ClassVar

from hookspecs.testing import run_host
from hookspecs.testing.suites.base import Suite


class CommandSuite(Suite):
    """It is listed with a summary, has a help text, and refuses an unknown flag in plain words."""

    command: ClassVar[str]

    def test_host_lists_it(self) -> None:
        listed = run_host("--help").stdout
        line = rf"^ {{4}}{re.escape(self.command)}(?: +|\n {{5,}})(?!.*cannot be loaded)\S"
        assert re.search(line, listed, re.MULTILINE), f"it lacks a claim or a docstring:\n{listed}"

    def test_it_has_a_help_text(self) -> None:
        result = run_host(self.command, "--help")
        assert not result.returncode and result.stdout, f"--help gives no help: {result.stderr}"

    def test_it_refuses_an_unknown_flag(self) -> None:
        result = run_host(self.command, "--no-such-flag")
        assert result.returncode, "it ignores an unknown flag"
        assert "Traceback" not in result.stderr, f"an unknown flag crashes it:\n{result.stderr}"
