"""Splits a reply into reasoning, content and tool calls, as it streams."""

from functools import partial
from typing import Literal

from hookspecs.chat import Part
from hookspecs.formats._markers import ID, SAMPLE_ID, Markers, opener, trigger
from hookspecs.formats._plan import Plan
from hookspecs.formats._reader import Reading
from hookspecs.formats._stream import Stream, Waiting

MAX_FALSE_STARTS = 32
"""After so many texts that only begin as a call does, the rest is not searched for calls."""


class Parser:
    """Implements `ReplyParser`."""

    def __init__(self, plan: Plan) -> None:
        self.reading: Literal["reasoning", "content", "call"]
        self.reading = "reasoning" if plan.in_thought else "content"
        self._plan = plan
        self._stream = Stream()
        self._parts: list[Part] = []
        self._false_starts = 0
        self._steps = self._reply()

    def push(self, text: str, last: bool = False) -> list[Part]:
        self._stream.text += text
        self._stream.ended, self._parts = last, []
        next(self._steps, None)
        return self._parts

    def _send(self, kind: Literal["reasoning", "content", "call", "arguments"], text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _reply(self) -> Waiting[None]:
        plan, stream, reasoning = self._plan, self._stream, self._plan.reasoning
        opens = plan.may_think and not plan.in_thought
        if plan.in_thought or (opens and (yield from stream.begins(reasoning.start, True))):
            if opens:
                stream.text = stream.text.lstrip().removeprefix(reasoning.start)
            if not (yield from self._thought()):
                return
            yield from self._gap()
        if plan.spec.forced:
            yield from stream.skip(int((yield from stream.begins("\n"))))
            yield from self._enforced_calls(plan.heads[0])
        elif plan.spec.content or (plan.enforced and not plan.has_preface):
            yield from self._calls_or_content()
        else:
            yield from self._content()

    def _thought(self) -> Waiting[bool]:
        """Whether an answer follows. It does not if the reply ends, or calls end the reasoning."""
        plan, stream, end = self._plan, self._stream, self._plan.reasoning.end
        self.reading, send = "reasoning", partial(self._send, "reasoning")
        yield from stream.skip_space()
        while marker := (yield from stream.until(plan.thought_ends, send, hold_space=True)):
            if marker != end and plan.enforced:
                stream.text = stream.text.lstrip()
                yield from self._enforced_calls(plan.thought_head)
                return False
            if marker != end:  # It is only a draft of a call if the reasoning goes on to its end.
                held: list[str] = []
                if not (yield from stream.until(Markers([end]), held.append, hold_space=True)):
                    stream.text = "".join(held) + stream.text
                    self._unclosed_thought()
                    return False
                send("".join(held))
            stream.text = stream.text.lstrip().removeprefix(end)
            self.reading = "content"
            return True
        send(stream.take())
        return False

    def _unclosed_thought(self) -> None:
        """Calls that run to the reply's end are calls, and all before them is reasoning."""
        text, starts = self._stream.take(), self._plan.thought_ends.pattern
        at = 0
        for _ in range(MAX_FALSE_STARTS):
            if not (start := starts.search(text, at)):
                break
            rest, readings = text[start.start() :], []
            while reading := self._plan.reader.read(rest, ended=True):
                readings.append(reading)
                rest = rest[reading.end :]
            if not rest.strip():
                self._send("reasoning", text[: start.start()].rstrip())
                for reading in readings:
                    self._send_calls(reading)
                return
            at = max(len(text) - len(rest), start.end())
        self._send("reasoning", text)

    def _gap(self) -> Waiting[None]:
        plan, stream = self._plan, self._stream
        if plan.spec.content or plan.reasoning.gap.strip():
            if (yield from stream.begins(plan.reasoning.gap)):
                stream.take(len(plan.reasoning.gap))
            elif plan.reasoning.gap.startswith(stream.text):
                stream.take()
            return
        for _ in range(max(len(plan.reasoning.gap), 2)):
            yield from stream.skip(int((yield from stream.begins("\n"))))

    def _calls_or_content(self) -> Waiting[None]:
        """The reply is all one or all the other, so a marker within content is plain text."""
        plan, stream = self._plan, self._stream
        for head in plan.heads:
            if (yield from stream.begins(opener(head))):
                yield from self._enforced_calls(head)
                return
        cut = stream.ended and any(stream.text.startswith(trigger(head)) for head in plan.heads)
        if (yield from stream.begins(plan.header)):
            stream.take(len(plan.header))
        elif cut or plan.header.startswith(stream.text):
            return
        while (yield from stream.wait(1)):
            self._send("content", stream.take())

    def _content(self) -> Waiting[None]:
        plan, stream, send = self._plan, self._stream, partial(self._send, "content")
        hold = bool(plan.call_starts)  # The white space before a call is no content.
        while marker := (yield from stream.until(plan.content_ends, send, hold)):
            if marker not in plan.call_starts:
                send(stream.take(stream.text.index(marker)))
                stream.take(len(marker))
                if marker == plan.reasoning.start and not (yield from self._thought()):
                    return
            elif plan.enforced:
                stream.text = stream.text.lstrip()
                head = next(head for head in plan.heads if trigger(head) == marker)
                yield from self._enforced_calls(head)
                return
            elif not (yield from self._free_calls()):
                send(stream.take(stream.text.index(marker) + len(marker)))
                if self._false_starts >= MAX_FALSE_STARTS:
                    break
        send(stream.take())

    def _free_calls(self) -> Waiting[bool]:
        """Whether calls come next. What only looks like one is content, so that nothing is lost."""
        stream, reader = self._stream, self._plan.reader
        self.reading, searched, reading = "call", 0, None
        while not (reading or stream.ended):
            if reader.closers.pattern.search(stream.text, searched):
                reading = reader.read(stream.text, ended=False)
            searched = reader.closers.undecided(stream.text)
            if not reading:
                yield
        reading = reading or reader.read(stream.text, ended=True)
        self.reading = "content"
        if not reading:
            self._false_starts += 1
            return False
        self._send_calls(reading)
        stream.take(reading.end)
        while not (stream.text.strip() or stream.ended):
            yield
        stream.text = stream.text if stream.text.strip() else ""
        return True

    def _send_calls(self, reading: Reading) -> None:
        for name, arguments in reading.calls:
            self._parts += Part("call", name), Part("arguments", arguments)

    def _enforced_calls(self, head: str) -> Waiting[None]:
        """The text begins with the head's opener, and follows the grammar until it ends."""
        plan, stream, format = self._plan, self._stream, self._plan.calls
        self.reading, send = "call", partial(self._send, "arguments")
        before = opener(head)
        while (yield from stream.skip(len(before.replace(ID, SAMPLE_ID)))):
            after, letters = head.partition("$name")[2], list[str]()
            ends = [after.partition(ID)[0]] if after else [format.arguments._opening, format.tail]
            if not (yield from stream.until(Markers(ends), letters.append)):
                return
            if (name := "".join(letters)) not in plan.schemas:  # A wrapper has replaced the model.
                return
            self._send("call", name)
            yield from stream.skip(len(after.replace(ID, SAMPLE_ID)))
            if not (
                yield from format.arguments._stream(stream, plan.schemas[name], plan.follows, send)
            ):
                return
            head, before = format.head, plan.follows.next_call
