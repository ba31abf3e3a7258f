"""For testing a chat format without a server: a template with a tokenizer, and a reply's reader."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from hookspecs.chat import ReplyFormat, ToolCall

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_TAG = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")
_LONGEST = 20_000
_END = "<|end of text|>"


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: Sequence[ToolCall] = ()


def read_reply(format: ReplyFormat, pieces: Iterable[str]) -> Reply:
    """What a new parser makes of a whole reply. Its calls' arguments must be complete."""
    parser, texts, calls = format.parser(), {"reasoning": "", "content": ""}, list[list[str]]()
    parts = [part for piece in pieces for part in parser.push(piece)]
    for kind, text in [*parts, *parser.push("", last=True)]:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            texts[kind] += text
    return Reply(**texts, calls=tuple(ToolCall(name, json.loads(text)) for name, text in calls))


class FakeTemplate:
    """A `ChatTemplate`. Its tokenizer has a token for each byte, and for each of `markers`.

    By default, the markers are all of the template's tags, such as `<tool_call>` and `[ARGS]`.
    """

    def __init__(self, source: str, markers: Iterable[str] | None = None) -> None:
        self.source = source
        texts = dict.fromkeys([_END, *(_TAG.findall(source) if markers is None else markers)])
        self.added_tokens = {text: 256 + number for number, text in enumerate(texts)}
        self._bytes = [*(bytes([byte]) for byte in range(256)), *map(str.encode, texts)]

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        **variables: Any,
    ) -> str:
        """As transformers does, with `<s>` and `</s>` as `bos_token` and `eos_token`."""
        from transformers.utils.chat_template_utils import render_jinja_template

        render: Any = render_jinja_template
        variables = {"bos_token": "<s>", "eos_token": "</s>", "tools": [*tools] or None} | variables
        return str(render([[*messages]], chat_template=self.source, **variables)[0][0])

    def probe(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = ()
    ) -> str:
        try:
            return self.render(messages, tools)
        except Exception:
            return ""

    def exchange(
        self, calls: Sequence[ToolCall], tools: Sequence[Mapping[str, Any]] = ()
    ) -> tuple[str, str]:
        """A prompt, and the turn with these calls that follows it, as the template writes them."""
        question = {"role": "user", "content": "Go on."}

        to_text = partial(json.dumps, ensure_ascii=False)

        def write(encode: Any) -> list[Mapping[str, Any]]:
            functions = [{"name": name, "arguments": encode(values)} for name, values in calls]
            listed = [{"id": "call00001", "type": "function", "function": one} for one in functions]
            return [question, {"role": "assistant", "content": "", "tool_calls": listed}]

        whole = self.probe(write(dict), tools) or self.render(write(to_text), tools)
        prompt = self.render([question], tools, add_generation_prompt=True)
        length = sum(takewhile(bool, map(str.__eq__, whole, prompt)))
        split = (tag.start() for tag in _TAG.finditer(whole) if tag.start() < length < tag.end())
        length = next(split, length)
        return whole[:length], whole[length:]

    def accepts(self, grammar: str, text: str) -> bool:
        """Whether a model can write the text, with each marker as its token or spelt out."""
        data, pending = text.encode(), [(self._matcher(grammar), 0)]
        while pending:
            matcher, at = pending.pop()
            if at == len(data) and matcher.is_accepting():
                return True
            tags = [id for id in self.added_tokens.values() if data.startswith(self._bytes[id], at)]
            for token in [
                token for token in (*data[at : at + 1], *tags) if _allows(matcher, token)
            ]:
                following = matcher.deep_copy() if tags else matcher
                following.consume_token(token)
                pending.append((following, at + len(self._bytes[token])))
        return False

    def sample(self, grammar: str, seed: int, phrases: Sequence[str] = ()) -> str:
        """Some text that the grammar allows. Markers and `phrases` are likely."""
        rng, matcher, data = random.Random(seed), self._matcher(grammar), b""
        texts = [text for text in (*self.added_tokens, *phrases, *"\"',)]}\n") if text != _END]
        likely = [
            tokens for text in texts if text for tokens in ([*text.encode()], self._encode(text))
        ]
        wishes: Iterator[int] = iter(())
        while not (matcher.is_stopped() or (matcher.is_accepting() and rng.random() < 0.1)):
            if (token := next(wishes, None)) is None or not _allows(matcher, token):
                wishes = iter(rng.choice(likely))
                token = next(wishes)
            if not _allows(matcher, token):
                mask = int.from_bytes(matcher.compute_bitmask(), "little") & ~(1 << 256)
                if not mask:
                    break
                token = rng.choice([id for id in range(len(self._bytes)) if mask >> id & 1])
            assert len(data) < _LONGEST, f"the grammar does not let {data[:300]!r} end"
            matcher.consume_token(token)
            data += self._bytes[token]
        assert matcher.is_accepting(), f"the grammar has a dead end after {data!r}"
        return data.decode()

    def _encode(self, text: str) -> list[int]:
        tokens = self.added_tokens
        parts = re.split(f"({'|'.join(map(re.escape, tokens))})", text)
        return [
            id for part in parts for id in ([tokens[part]] if part in tokens else part.encode())
        ]

    def _matcher(self, grammar: str) -> LLMatcher:
        from llguidance import LLMatcher

        lark = LLMatcher.grammar_from_lark(grammar + '\n%llguidance {"no_forcing": true}')
        matcher = LLMatcher(self._tokenizer, lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
        added = [{"id": id, "content": t, "special": True} for t, id in self.added_tokens.items()]
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]}
        model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        spec = {"added_tokens": [one | flags for one in added], "decoder": decoder, "model": model}
        return LLTokenizer(json.dumps(spec), eos_token=self.added_tokens[_END])


def _allows(matcher: LLMatcher, token: int) -> bool:
    return token != 256 and not matcher.is_stopped() and bool(matcher.validate_tokens([token]))
