"""What one reply may hold. Its grammar and its parser both follow this."""

from functools import cached_property

from hookspecs.chat import ReplySpec
from hookspecs.formats._markers import MARKER, Markers, opener, trigger
from hookspecs.formats._reader import CallReader
from hookspecs.formats._schemas import Schema
from hookspecs.formats._syntax import Follows
from hookspecs.formats.description import CallFormat, Reasoning

NO_REASONING = Reasoning("", "")


class Plan:
    def __init__(self, calls: CallFormat, reasoning: Reasoning | None, spec: ReplySpec) -> None:
        self.calls, self.spec = calls, spec
        self.reasoning = reasoning = reasoning or NO_REASONING
        self.schemas = {tool.name: Schema(tool.schema) for tool in spec.tools}
        self.parallel = spec.parallel and calls.parallel
        binding = spec.forced or spec.content or not spec.parallel
        self.enforced = any(binding or tool.strict for tool in spec.tools)
        """Whether a grammar constrains the calls."""
        self.header = "" if spec.begun else reasoning.answer
        """What precedes the content."""

        prompt, begun = spec.prompt[-100:].rstrip(), spec.begun
        is_over = not reasoning.end or prompt.endswith(reasoning.end) or reasoning.end in begun
        is_open = prompt.endswith(reasoning.start) or begun.lstrip().startswith(reasoning.start)
        self.in_thought = not is_over and is_open
        self.may_think = self.in_thought or not (is_over or begun)

        self.follows = Follows(
            calls.tail + calls.separator + opener(calls.head), calls.tail + calls.end
        )
        self.reader = CallReader(calls, {} if self.enforced else self.schemas)

    @cached_property
    def heads(self) -> list[str]:
        """Those that the grammar allows for a first call."""
        heads = self.calls.heads if self.enforced else []
        if self.spec.forced:
            return heads[:1]
        if self.spec.content and not self.header:  # Content could begin as a plain head does.
            return [head for head in heads if MARKER.match(head)] or heads
        return heads

    @cached_property
    def has_preface(self) -> bool:
        """Whether content may precede enforced calls."""
        bare = self.header or not MARKER.match(self.calls.heads[0])
        return not (self.spec.forced or self.spec.content or bare)

    @cached_property
    def thought_head(self) -> str:
        """The head of an enforced call that ends the reasoning, if there is one."""
        return self.heads[0] if self.heads and MARKER.match(self.heads[0]) else ""

    @cached_property
    def thought_ends(self) -> Markers:
        if self.enforced:
            return Markers([self.reasoning.end, trigger(self.thought_head)])
        return Markers([self.reasoning.end, *self.call_starts])

    @cached_property
    def content_ends(self) -> Markers:
        reasoning, headers = self.reasoning, []
        if reasoning.answer:
            headers = [reasoning.start, reasoning.end, reasoning.gap, reasoning.answer]
        return Markers([*headers, *reasoning.ignored, *self.call_starts])

    @cached_property
    def call_starts(self) -> set[str]:
        if self.enforced:
            return {trigger(head) for head in self.heads if self.has_preface}
        return self.reader.starts if self.schemas else set()

    def texts(self) -> list[str]:
        """All the fixed text that the parser looks for."""
        reasoning, calls = self.reasoning, self.calls
        texts = [reasoning.answer, *reasoning.ignored]
        if self.may_think or reasoning.answer:
            texts += reasoning.start, reasoning.end, reasoning.gap
        for form in (calls, *calls.slips) if self.schemas else ():
            texts += *form.heads, form.tail, form.separator, form.end, form.arguments._example
        return texts
