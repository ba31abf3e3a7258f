"""Compiles a grammar in a disposable process first, in case compiling it is fatal.

llguidance's own limits miss a few grammars: a long chain of rules overflows the stack, and rules
that each double the next exhaust memory. Either would stop the engine.
"""

import resource
import subprocess
import sys

from llguidance import LLMatcher, LLParserLimits

LEAST_SECONDS, MOST_SECONDS, BYTES_A_SECOND = 2, 10, 2**14
"""Seconds of CPU time. A small grammar gets less, since others wait for its thread."""
MEMORY_BYTES = 2**30
STACK_BYTES = 2**23

LIMITS = LLParserLimits(
    # The defaults are too low for hundreds of tools or of optional properties.
    initial_lexer_fuel=10**7,
    max_items_in_row=10_000,
    step_max_items=200_000,
    verbose_errors=False,  # Verbose errors would quote the reply.
)


def survives(grammar: str) -> bool:
    """Raise if compiling is fatal or too slow. A grammar that passes may still be invalid."""
    command = [sys.executable, "-P", __file__]
    return not subprocess.run(command, input=grammar.encode(), capture_output=True).returncode


def main() -> None:
    grammar = sys.stdin.buffer.read().decode()
    for kind, wanted in {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: min(LEAST_SECONDS + len(grammar) // BYTES_A_SECOND, MOST_SECONDS),
        resource.RLIMIT_DATA: MEMORY_BYTES,
        resource.RLIMIT_STACK: STACK_BYTES,
    }.items():
        _, most = resource.getrlimit(kind)
        limit = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
        resource.setrlimit(kind, (limit, limit))
    LLMatcher.validate_grammar(grammar, limits=LIMITS)


if __name__ == "__main__":
    main()
