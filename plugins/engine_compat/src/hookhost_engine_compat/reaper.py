"""Ends the engine's processes if the server dies without stopping them, as after `kill -9`.

This file is also the script of the small process that does so.
"""

import os
import select
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

POLL_SECONDS = 0.5
TERM_SECONDS = 3


class Reaper:
    """The engine's processes are those that start before `engine_started`, and their children."""

    def __init__(self) -> None:
        server = psutil.Process()
        others = [str(one.pid) for one in server.children()]
        self._line, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(server.pid), *others],
                stdin=theirs.fileno(),
                start_new_session=True,  # The terminal's signals are for the server.
            )

    def engine_started(self) -> None:
        """Return once the reaper has seen them all. If none was started, it is not needed."""
        with suppress(OSError):
            self._line.send(b"s")
            if not self._line.recv(1):
                self._process.wait()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._line.close()


def _descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running():
                found |= {process, *process.children(recursive=True)}
    return found


def main() -> None:
    parent, *others = map(int, sys.argv[1:])
    line, server, starting = socket.socket(fileno=0), psutil.Process(parent), True
    spared = {*others, psutil.Process().pid}
    known: set[psutil.Process] = set()
    with suppress(OSError, psutil.Error):
        while os.getppid() == parent:  # A forked process keeps the line open.
            told = bool(select.select([line], [], [], POLL_SECONDS)[0])
            if told and not line.recv(1):
                break
            if starting:
                known |= {one for one in server.children() if one.pid not in spared}
            known = _descendants(known)
            if told:
                if not known:
                    return
                starting = False
                line.send(b"s")
    known = _descendants(known)
    for process in known:
        with suppress(psutil.Error):
            process.terminate()
            process.resume()
    for process in psutil.wait_procs(known, TERM_SECONDS)[1]:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main()
