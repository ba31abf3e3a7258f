"""Runs each suite in a process of its own, since one faulty kernel ends all work of its process."""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory, TemporaryFile

import psutil

from gpu_check import checkout

SUITE_SECONDS = 300
MOST_JOBS = 14


def main(folder):
    parser = argparse.ArgumentParser("gpu_check", description="Checks the GPU back end.")
    parser.add_argument("only", nargs="*", help="run the checks whose names hold one of these")
    parser.add_argument("--tiny", action="store_true", help="use Triton's interpreter, on the CPU")
    arguments = parser.parse_args()
    if arguments.tiny:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.
    paths = [*checkout.register(folder), os.environ.get("PYTHONPATH", ".")]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)

    from gpu_check import suites
    from hookspecs import ConfigError

    try:
        device = suites.device()
    except ConfigError as error:
        sys.exit(f"error: {error}; ARGS=--tiny needs no GPU")
    chosen = [
        own
        for suite in suites.plan(device)
        if (own := [name for name in suite if any(w in name for w in arguments.only or [""])])
    ]
    if not chosen:
        sys.exit(f"error: no check's name holds {' or '.join(arguments.only)}")

    began = time.monotonic()
    timed = [names for names in chosen if names[0].startswith("speed")]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_JOBS)) as pool:
        results = list(pool.map(run, [names for names in chosen if names not in timed]))
    failed = [name for names in (*results, *map(run, timed)) for name in names]
    total, seconds = sum(map(len, chosen)), time.monotonic() - began
    print(f"{total - len(failed)} of {total} checks passed, in {seconds:.0f} s")
    sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)


def run(names):
    """Returns the checks that did not pass."""
    with TemporaryFile("w+") as log:
        command = [sys.executable, "-u", "-m", "gpu_check.suites", *names]
        suite = psutil.Popen(command, stdout=log, stderr=log)
        try:
            suite.wait(SUITE_SECONDS)
        except psutil.TimeoutExpired:
            for process in *suite.children(), suite:  # Its servers would keep the GPU busy.
                process.kill()
            print(f"FAILED  after {SUITE_SECONDS} s", file=log)
        log.seek(0)
        print(printed := log.read(), end="")
    return [name for name in names if f"ok      {name} (" not in printed]


with TemporaryDirectory() as folder:
    main(folder)
