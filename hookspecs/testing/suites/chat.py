"""What every chat format must do."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from hookspecs import ChatFormat, Config, ReplySpec, Tool, ToolCall
from hookspecs.testing import (
    FakeTemplate,
    Reply,
    Server,
    call_hook,
    load_plugin,
    plugin_flags,
    read_reply,
)
from hookspecs.testing.suites.base import Suite, require_no_error


def _object(**properties: Any) -> dict[str, Any]:
    fields = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "object", **fields}


STRING = {"type": "string"}
NOTE = _object(
    code=STRING,
    count={"type": "integer"},
    done={"type": "boolean"},
    inner=_object(items={"type": "array"}, name=STRING, ratio={"type": "number"}),
    owner={"anyOf": [STRING, {"type": "null"}]},
    text=STRING,
)
PICK = _object(
    flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    size={"enum": [1, 2]},
    word={"type": "string", "maxLength": 3},
)
SCHEMAS = {"note": NOTE, "pick": PICK, "time": _object(), "say": _object(a=STRING, b=STRING)}
TOOLS = [Tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
OFFERED = [
    {"type": "function", "function": {"name": name, "description": "-", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
TEXTS = [
    "",
    " 7 ",
    "He said \"hi\", it's 'a', 'b' and f('c') too",
    "\n  one\n\ttwo\\n C:\\new\n",
    'å 你好 😀 {"a": [1]}',
]


def _note(text: str) -> ToolCall:
    inner = {"items": [1, "two", None, [True], {"k": False}], "name": text, "ratio": -1.5}
    fields = {"code": "7", "count": 7, "done": True, "inner": inner, "owner": None, "text": text}
    return ToolCall("note", fields)


def _fits(name: str, values: Mapping[str, Any]) -> bool:
    if values.keys() != SCHEMAS[name]["properties"].keys():
        return False
    if name != "pick":
        return all(isinstance(value, str) for value in values.values())
    flags, size, word = values["flags"], values["size"], values["word"]
    has_flags = len(flags) <= 2 and all(isinstance(flag, bool) for flag in flags)
    return has_flags and size in (1, 2) and isinstance(word, str) and len(word) <= 3


class ChatFormatSuite(Suite):
    """It reads the calls that its template writes, and its grammar and its parser agree.

    Override the fixture `template` with a `FakeTemplate` that writes calls in the format, and
    `stop_token` with the text at which the model's turn ends.
    """

    @pytest.fixture(scope="class")
    @classmethod
    def template(cls) -> FakeTemplate:
        raise NotImplementedError("override the fixture `template`")

    @pytest.fixture(scope="class")
    @classmethod
    def stop_token(cls) -> str:
        return "<|im_end|>"

    @pytest.fixture(scope="class")
    @classmethod
    def format(cls, template: FakeTemplate, options: Mapping[str, object]) -> ChatFormat:
        plugin = load_plugin(cls.plugin, **options)
        format: ChatFormat = call_hook(
            plugin, "host_chat_format", config=Config(), template=template
        )
        assert format and format.native, "it does not know the template"
        return format

    def test_it_does_not_claim_a_template_without_calls(
        self, options: Mapping[str, object]
    ) -> None:
        plain = FakeTemplate("{% for m in messages %}{{ m.content }}{% endfor %}")
        plugin = load_plugin(self.plugin, **options)
        format = call_hook(plugin, "host_chat_format", config=Config(), template=plain)
        assert not (format and format.native)

    @pytest.mark.parametrize("text", [*TEXTS, None], ids=[*map(ascii, TEXTS), "its own markers"])
    def test_a_call_that_the_template_writes_is_read_back_and_allowed(
        self, format: ChatFormat, template: FakeTemplate, stop_token: str, text: str | None
    ) -> None:
        if text is None:
            written = format.write([ToolCall("say", {"a": "x"})])
            markers = [marker for marker in template.added_tokens if marker in written]
            text = " ".join([*markers, *written.split()])
        calls = [_note(text)]
        self._check(format, calls, *self._exchange(template, calls, stop_token))

    def test_it_reads_the_calls_that_it_writes(self, format: ChatFormat) -> None:
        calls = [_note("a"), ToolCall("time", {}), _note("b")]
        for count in 1, 3:
            reply = format.reply(ReplySpec(tools=[Tool(one.name, one.schema) for one in TOOLS]))
            found = read_reply(reply, format.write(calls[:count]))
            assert found == Reply(calls=tuple(calls[:count])), f"they read as {found}"

    @pytest.mark.parametrize("forced", [True, False], ids=["forced", "strict"])
    @pytest.mark.parametrize("parallel", [True, False], ids=["parallel", "single"])
    def test_whatever_its_grammar_allows_reads_as_valid_calls(
        self, format: ChatFormat, template: FakeTemplate, forced: bool, parallel: bool
    ) -> None:
        reply = format.reply(ReplySpec(tools=TOOLS[1:], forced=forced, parallel=parallel))
        assert reply.grammar, "it enforces nothing"
        written, counts = format.write([ToolCall("say", {"a": "\0", "b": "\0"})]), set()
        phrases = written.replace("\\u0000", "\0").replace("\\x00", "\0").split("\0")
        for seed in range(12):
            text = template.sample(reply.grammar, seed, [*phrases, *written.splitlines(True)])
            found = read_reply(reply, text)
            assert found == read_reply(reply, [text]), f"{text!r} reads differently in pieces"
            assert all(_fits(*call) for call in found.calls), f"{text!r} reads as {found}"
            assert (found.calls and not found.content) or not forced, f"{text!r} reads as {found}"
            counts.add(len(found.calls))
        assert parallel or max(counts) <= 1

    def test_what_is_no_call_is_all_content(self, format: ChatFormat) -> None:
        reply = format.reply(ReplySpec(tools=[Tool("note", NOTE)]))
        call = format.write([_note("a")])
        for text in " a < b [c] {d} ", call[: len(call) // 3], call.replace("note", "unknown"):
            assert read_reply(reply, text) == Reply(content=text), f"{text!r} is not all content"

    def test_a_server_forces_a_valid_call(
        self,
        template: FakeTemplate,
        options: Mapping[str, object],
        tiny_checkpoint: Callable[..., Path],
    ) -> None:
        flags = "--threads=1", f"--chat-template={template.source}"
        asked = {
            "messages": [{"role": "user", "content": "Go on."}],
            "tools": OFFERED[1:2],
            "tool_choice": {"type": "function", "function": {"name": "pick"}},
            "reasoning_effort": "none",
            "max_tokens": 400,
            "seed": 0,
            "n": 8,
        }
        with Server(tiny_checkpoint(), *flags, *plugin_flags(self.plugin, **options)) as server:
            response = server.http.post("/v1/chat/completions", json=asked)
            require_no_error(server.log)
        assert response.is_success, response.text
        messages = [choice["message"] for choice in response.json()["choices"]]
        if not (answers := [message for message in messages if "reasoning" not in message]):
            pytest.skip("its reasoning cannot be turned off, and random weights never end it")
        for message in answers:
            [call] = message["tool_calls"]
            assert _fits(call["function"]["name"], json.loads(call["function"]["arguments"]))

    def _exchange(
        self, template: FakeTemplate, calls: Sequence[ToolCall], stop_token: str
    ) -> tuple[FakeTemplate, str, str]:
        prompt, turn = template.exchange(calls, OFFERED)
        assert stop_token in turn, f"the turn {turn!r} lacks the fixture `stop_token`"
        return template, prompt, turn[: turn.rindex(stop_token)]

    def _check(
        self,
        format: ChatFormat,
        calls: Sequence[ToolCall],
        template: FakeTemplate,
        prompt: str,
        text: str,
    ) -> None:
        expected = json.dumps(Reply(calls=calls))  # In Python, True equals 1.
        free = [Tool(tool.name, tool.schema) for tool in TOOLS]
        for spec in (
            ReplySpec(prompt=prompt, tools=free),
            ReplySpec(prompt=prompt, tools=free, parallel=len(calls) > 1),
            ReplySpec(prompt=prompt, tools=TOOLS),
            ReplySpec(prompt=prompt, tools=TOOLS, forced=True),
        ):
            reply = format.reply(spec)
            assert not reply.grammar or template.accepts(reply.grammar, text), f"{text!r} is banned"
            for pieces in text, *([text[:cut], text[cut:]] for cut in range(len(text))):
                assert json.dumps(read_reply(reply, pieces)) == expected, f"{pieces!r} is misread"
