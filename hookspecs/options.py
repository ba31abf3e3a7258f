"""How the host and plugins declare settings."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, lt=2**31)]
"""A positive integer."""


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    """A set of settings. Each field becomes a flag, a TOML key and a keyword of `LLM`.

    A field needs a default, and is described with `option`:

        lanes: Annotated[Count, option("Prompts that prefill at once.")] = 1

    To refuse a combination of values, raise `ValueError` in `__post_init__`.
    """


def option(help: str, *, changes_results: bool = False) -> Meta:
    """Describe a field of `Options`, and say whether its value can change tokens or logprobs."""
    return Meta(description=help, extra={"changes_results": changes_results})
