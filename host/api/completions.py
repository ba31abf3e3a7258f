"""`POST /v1/completions`."""

import asyncio
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from hookspecs import GenerateRequest, RequestError, TokenLogprobs
from host.api.bodies import CompletionBody, new_id, read_fields, take
from host.api.detokenizer import Detokenizer
from host.api.frontend import Frontend
from host.api.generation import Delta
from host.api.reply import Reply

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES = 4096

Prompt = str | list[int]


def _prompts(body: CompletionBody) -> list[Prompt]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    tokens = [item for item in body.prompt if isinstance(item, int)]
    prompts: list[Prompt] = [item for item in body.prompt if not isinstance(item, int)]
    if tokens and prompts:
        raise RequestError("prompt mixes token ids with whole prompts", "prompt")
    if len(prompts) * body.n > MAX_CHOICES:
        problem = f"{len(prompts)} prompts with n = {body.n} make over {MAX_CHOICES} choices"
        raise RequestError(problem, "prompt")
    return prompts or [tokens]


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, frontend: Frontend, body: CompletionBody, requests: Sequence[GenerateRequest]
    ) -> None:
        super().__init__(frontend, body, requests)
        self._tokenizer = frontend.tokenizer
        self._echoed = _prompts(body) if body.echo else None
        self._sent = requests
        self._echo_lengths: dict[int, int] = {}

    def choice_fields(self, delta: Delta) -> dict[str, Any]:
        text, tokens = delta.text, delta.token_ids
        odds: list[TokenLogprobs | None] = list(delta.logprobs)
        offsets = []
        if self._echoed and delta.first:
            number, prompt_ids = delta.index // self.asked.n, self.prompt_of(delta)
            prompt, unchanged = (
                self._echoed[number],
                prompt_ids == self._sent[number].prompt_token_ids,
            )
            echo = (
                prompt
                if isinstance(prompt, str) and unchanged
                else self._tokenizer.decode(prompt_ids)
            )
            self._echo_lengths[delta.index] = len(echo)
            text, tokens = echo + text, [*prompt_ids, *tokens]
            odds = [None, *(delta.prompt_logprobs or []), *odds]
            offsets = self._offsets(prompt_ids, echo)
        if self.asked.logprobs is None:
            return {"text": text, "logprobs": None}
        offsets += [self._echo_lengths.get(delta.index, 0) + offset for offset in delta.offsets]
        return {"text": text, "logprobs": self.logprobs.for_completion(tokens, odds, offsets)}

    def _offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """A tokenizer may have added a first token or a space, so align the two at their ends."""
        reader = Detokenizer(self._tokenizer, skip_special_tokens=False)
        starts = []
        for token in tokens:
            starts.append(reader.length)
            reader.push(token)
        added = max(reader.length - len(text), 0)
        return [max(start - added, 0) for start in starts]


def completion_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    def prepare(body: CompletionBody, extensions: dict[str, Any]) -> list[GenerateRequest]:
        request_id, requests = new_id("cmpl"), []
        for prompt in _prompts(body):
            if isinstance(prompt, str):
                prompt = (
                    frontend.tokenizer.encode(prompt, body.add_special_tokens) if prompt else []
                )
            changes = {}
            if body.token_limit is None:
                room = frontend.admission.max_model_len - len(prompt)
                changes["max_tokens"] = max(min(max(DEFAULT_MAX_TOKENS, body.min_tokens), room), 1)
            if body.echo and body.logprobs is not None:
                changes["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
            requests.append(body.to_request(request_id, prompt, extensions, **changes))
        return requests

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        fields = await read_fields(request, frontend.model_name)
        body = take(fields, CompletionBody)
        return CompletionReply(frontend, body, await asyncio.to_thread(prepare, body, fields))

    return router
