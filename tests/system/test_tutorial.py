"""Does what docs/tutorial.md says, in an environment of its own and without the network."""

import os
import re
import shlex
import signal
import subprocess
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path

import pytest

from hookspecs.testing import free_port
from support import REAL_MODEL

ROOT = Path(__file__).parents[2]


def write(path, text):
    return f"printf %s {shlex.quote(text)} > {path}"


def as_command(language, text):
    """A diff is applied, and Python that begins with its file's name is saved."""
    first, *lines = text.splitlines(keepends=True)
    if language == "diff":
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        edit = "p, a, b = sys.argv[1:]; s = open(p).read(); assert a in s, a; "
        edit += "open(p, 'w').write(s.replace(a, b))"
        return shlex.join(["python", "-c", f"import sys; {edit}", first.split()[1], old, new])
    if language == "python":
        saved = first.startswith("# ")
        return write(first.split()[1], text) if saved else f"grep -qrF {shlex.quote(text[:-1])} ."
    return text


def borrowing_environment(folder):
    """It imports what this one has, and installs into itself. Returns its commands' folder."""
    venv.create(folder)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    borrowed = sysconfig.get_path("purelib")  # With its own .pth files, for editable installs.
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({borrowed!r})")
    for module in "host", "pip", "pytest":
        (command := folder / "bin" / module).write_text(f'#!/bin/sh\nexec python -m {module} "$@"')
        command.chmod(0o755)
    return folder / "bin"


@pytest.mark.slow
def test_the_tutorial_s_commands_work(tmp_path, tiny_checkpoint):
    page = (ROOT / "docs/tutorial.md").read_text()
    page = page.replace(REAL_MODEL, str(tiny_checkpoint())).replace("8000", str(free_port()))
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    script = "\n".join(as_command(*block) for block in blocks)
    environment = os.environ | {
        "PATH": f"{borrowing_environment(tmp_path / 'venv')}:{os.environ['PATH']}",
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads it as the value of build isolation.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # Other packages' plugins take seconds to load.
        "PYTEST_PLUGINS": "hookspecs.testing.fixtures",
        "HF_HUB_OFFLINE": "1",
        "no_proxy": "127.0.0.1",
        "GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig"),
    }
    (tmp_path / "gitconfig").write_text("[user]\nname = test\nemail = test@example.org\n")

    with (tmp_path / "log").open("w") as log:
        command = ["bash", "-e", "-c", script]
        shell = subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            status = shell.wait(600)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    output = (tmp_path / "log").read_text()
    assert status == 0, output
    assert "chat_first (hookhost-chat-first 0.1.0)" in output
    assert " 9 passed in " in output
    assert '"object":"text_completion"' in output
    assert list(tmp_path.glob("chat-first/dist/hookhost_chat_first-0.1.0-*.whl"))
