"""Turns one request's tokens into text."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hookspecs import (
    FinishReason,
    GenerateOutput,
    GenerateRequest,
    Part,
    RequestError,
    TokenLogprobs,
)
from host.engine.parking import count_logprobs
from host.frontend.detokenizer import Detokenizer
from host.frontend.markup import Markup
from host.frontend.prediction import PredictionCount
from host.frontend.stops import StopStrings
from host.frontend.tokenizer import Tokenizer


@dataclass
class Delta:
    """A piece of one choice, or all of it."""

    index: int
    first: bool = True
    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """Where each token begins in the choice's whole text."""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: Sequence[TokenLogprobs] | None = None
    cached_tokens: int = 0
    extensions: dict[str, Any] = field(default_factory=dict)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or the caller's stop token, if one ended the choice."""
    pooled: Sequence[float] | None = None

    @property
    def text(self) -> str:
        return self.joined("content")

    @property
    def num_logprobs(self) -> int:
        return count_logprobs(self.logprobs) + count_logprobs(self.prompt_logprobs)

    def joined(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.token_ids += later.token_ids
        self.offsets += later.offsets
        self.logprobs += later.logprobs
        self.extensions |= later.extensions
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


class Choice:
    """Reads one request's outputs."""

    def __init__(
        self, index: int, request: GenerateRequest, tokenizer: Tokenizer, markup: Markup
    ) -> None:
        self.index = index
        self.generated = self.reasoning_tokens = self.cached_tokens = 0
        self.accepted = asyncio.Event()
        self._tokenizer = tokenizer
        self._markup = markup
        self._parser = markup.parser()
        self._first = True
        self._follow(request)

    def on_accepted(self, request: GenerateRequest) -> None:
        """Adopt the request as the wrappers have changed it."""
        if self._first:
            self._follow(request)
            self.accepted.set()

    def _follow(self, request: GenerateRequest) -> None:
        self.request = request
        self.prediction = PredictionCount(request.prediction_token_ids)
        self._sampling = sampling = request.sampling
        stops = [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop
        if "" in stops:
            raise RequestError("a stop string is empty", "stop")
        self._stops = StopStrings(self._tokenizer.stop_patterns(tuple(stops)))
        skipped = self._tokenizer.special_ids if sampling.skip_special_tokens else frozenset()
        self._text = Detokenizer(
            self._tokenizer, skipped - self._markup.token_ids, self._markup.begins_text
        )
        eos_ids = () if sampling.ignore_eos else self._tokenizer.eos_ids
        self._stop_ids = {*sampling.stop_token_ids, *eos_ids}

    def read(self, output: GenerateOutput) -> Delta:
        delta = Delta(
            self.index, self._first, finish_reason=output.finish_reason, pooled=output.pooled
        )
        delta.prompt_logprobs, delta.cached_tokens = output.prompt_logprobs, output.cached_tokens
        delta.extensions |= output.extensions
        self._first = False
        self.cached_tokens += output.cached_tokens
        for token in output.token_ids:
            self.generated += 1
            self.prediction.push(token)
            delta.token_ids.append(token)
            delta.offsets.append(self._text.length)
            if output.finish_reason == "stop" and token in self._stop_ids:
                delta.stop_reason = token if token in self._sampling.stop_token_ids else None
                if self._sampling.include_stop_str_in_output:
                    self._pass_on(self._parser.push(self._text.push(token)), delta)
                break
            before = self._parser.reading
            self._pass_on(self._parser.push(self._decode(token)), delta)
            self.reasoning_tokens += "reasoning" in (before, self._parser.reading)
            if self._stops.found:
                break
        delta.logprobs += (output.logprobs or [])[: len(delta.token_ids)]
        if delta.finish_reason and not self._stops.found:
            self._pass_on(self._parser.push(self._text.finish(), last=True), delta)
            self._release(delta)
        return delta

    def _decode(self, token: int) -> str:
        if token in self._text.skipped and self._parser.reading == "content":
            return self._stops.marks.get(token, "")
        return self._text.push(token)

    def _pass_on(self, parts: list[Part], delta: Delta) -> None:
        """Stop strings apply only to content, since they would cut reasoning or a call short."""
        for part in parts:
            if part.kind != "content":
                self._release(delta)
                delta.parts.append(part)
                continue
            if text := self._stops.push(part.text, self.generated > self._sampling.min_tokens):
                delta.parts.append(Part("content", text))
            if self._stops.found:
                if self._sampling.include_stop_str_in_output:
                    delta.parts.append(Part("content", self._stops.found))
                delta.finish_reason, delta.stop_reason = "stop", self._stops.found
                return

    def _release(self, delta: Delta) -> None:
        if text := self._stops.release():
            delta.parts.append(Part("content", text))
