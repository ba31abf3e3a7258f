"""A model's calls and reasoning, as data.

In these texts, a *marker* is a tag such as `<tool_call>` or `[ARGS]`. A grammar writes one as its
token if the tokenizer has one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from hookspecs.formats._markers import ID
from hookspecs.formats._syntax import Syntax
from hookspecs.formats.json_arguments import Json


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls: `start`, the calls with `separator` between them, `end`."""

    call: str
    """One call, with `$name` and then `$arguments`. `$id` is nine letters or digits.

    In a slip, `$json` stands for both: an object with a name and arguments, or a list of those.
    """
    arguments: Syntax = Json()  # noqa: RUF009  (It is frozen.)
    """`Json`, `Tags` or `Literals`."""
    separator: str = ""
    start: str = ""
    end: str = ""
    parallel: bool = True
    """Whether the model makes several calls in one reply."""
    other_heads: Sequence[str] = ()
    """What else may precede a first call's arguments. A grammar allows these too, unless forced."""
    slips: Sequence["CallFormat"] = ()
    """Other forms that are read as calls when no grammar applies."""
    fallback: "CallFormat | None" = None
    """What is enforced instead, if `arguments` cannot be held to a tool's schema."""

    def __post_init__(self) -> None:
        if "$json" in self.call:
            return
        if self.call.count("$arguments") != 1:
            raise ValueError(f"the call {self.call!r} needs $name, and then $arguments once")
        for head in self.heads:
            opener, name, _ = head.partition("$name")
            if not (name and opener.strip()) or ID in opener:
                raise ValueError(f"the head {head!r} needs some fixed text, and then $name")

    @property
    def head(self) -> str:
        """The part of `call` before the arguments."""
        return self.call.replace("$json", "$arguments").partition("$arguments")[0]

    @property
    def tail(self) -> str:
        """The part after them."""
        return self.call.replace("$json", "$arguments").partition("$arguments")[2]

    @property
    def heads(self) -> list[str]:
        """All that may precede the arguments of a first call."""
        return [self.start + self.head, *self.other_heads]


@dataclass(frozen=True)
class Reasoning:
    """How a model sets its reasoning apart."""

    start: str
    end: str
    gap: str = ""
    """What lies between `end` and the answer. The template's own white space replaces it."""
    answer: str = ""
    """The header of the content, for a model whose reply is a series of messages."""
    ignored: Sequence[str] = ()
    """That model's other headers, which are no part of the content."""
    efforts: Sequence[str] = ()
    """The levels of `reasoning_effort` that it knows, if its template does not refuse others."""
