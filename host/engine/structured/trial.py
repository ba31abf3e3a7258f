"""Compiles a grammar in a disposable process first, in case compiling it is fatal or slow.

llguidance's own limits miss some grammars: a long chain of rules overflows the stack, rules that
each double the next exhaust memory, and time grows with the square of the number of rules. A thread
could not be stopped. This file is also that process's script, so it imports nothing of the host.
"""

import json
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryFile

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

MEMORY_BYTES = 2**30
STACK_BYTES = 2**23
POLL_SECONDS = 0.05
UNREADABLE = 3
"""The exit status with which the script prints an error in place of the grammar."""

INCLUDE = "// A client's grammar, in Lark or GBNF: "
"""It begins a line that the script expands, since reading such a grammar can take minutes too."""

LIMITS = LLParserLimits(
    # The defaults are too low for hundreds of tools or of optional properties.
    initial_lexer_fuel=10**7,
    max_items_in_row=10_000,
    step_max_items=200_000,
    verbose_errors=False,  # Verbose errors would quote the reply.
)


def run(lark: str, seconds: float, abandoned: Callable[[], bool]) -> str:
    """The grammar with its includes expanded. One that passes may still be invalid.

    It raises `TimeoutError` after `seconds` of CPU time, `ValueError` if the grammar is at fault,
    and another `OSError` if the machine is.
    """
    with TemporaryFile() as source:
        source.write(lark.encode())
        source.seek(0)
        command = [sys.executable, "-P", __file__, str(seconds)]
        trial = subprocess.Popen(
            command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    output = None
    while output is None:
        with suppress(subprocess.TimeoutExpired):
            output = trial.communicate(timeout=POLL_SECONDS)[0].decode(errors="replace")
        if abandoned():
            trial.kill()
    if trial.returncode == -signal.SIGPROF:
        raise TimeoutError
    if trial.returncode == -signal.SIGKILL:
        raise ChildProcessError("its process was killed")
    if trial.returncode:
        fatal = "it is too deep, or takes too much memory to compile"
        raise ValueError(output if trial.returncode == UNREADABLE else fatal)
    return output


def _expand(lark: str) -> str:
    include = re.compile(f"^{INCLUDE}(.*)$", re.MULTILINE)
    return include.sub(lambda line: _expand(any_to_lark(json.loads(line[1]))), lark)


def main() -> None:
    lark = sys.stdin.buffer.read().decode()
    for kind, wanted in {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_DATA: MEMORY_BYTES,
        resource.RLIMIT_STACK: STACK_BYTES,
    }.items():
        _, most = resource.getrlimit(kind)
        limit = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
        resource.setrlimit(kind, (limit, limit))
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
    try:
        lark = _expand(lark)
    except Exception as error:  # The converter of GBNF raises bare Exceptions.
        sys.stdout.buffer.write(f"the grammar is neither Lark nor GBNF: {error}".encode())
        sys.exit(UNREADABLE)
    grammar = LLMatcher.grammar_from_lark(lark)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS).compute_bitmask()
    sys.stdout.buffer.write(lark.encode())


if __name__ == "__main__":
    main()
