"""`POST /v1/completions`."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from hookspecs import GenerateRequest, RequestError, TokenLogprobs
from hookspecs.generate import TokenId
from hookspecs.validation import openapi_body, openapi_reply
from host.api.body import read_body
from host.api.choices import Choices
from host.api.schemas import Completion
from host.frontend.bodies import GenerationBody, new_id
from host.frontend.choice import Delta
from host.frontend.detokenizer import Detokenizer
from host.frontend.fields import Fields
from host.frontend.frontend import Frontend

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES = 4096

Prompt = str | list[int]


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    echo: bool = False
    add_special_tokens: bool = True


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


class CompletionChoices(Choices):
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        frontend: Frontend,
        body: CompletionBody,
        prompts: list[Prompt],
        requests: Sequence[GenerateRequest],
    ) -> None:
        super().__init__(frontend, body, requests)
        self._tokenizer = frontend.tokenizer
        self._echoes = body.echo
        self._prompts = prompts
        self._sent = requests
        self._echo_lengths: dict[int, int] = {}

    def choice_fields(self, delta: Delta) -> dict[str, Any]:
        text, tokens = delta.text, delta.token_ids
        logprobs: list[TokenLogprobs | None] = list(delta.logprobs)
        offsets = []
        if self._echoes and delta.first:
            prompt_ids = self.prompt_of(delta)
            echo = self._echo(delta.index // self.asked.n, prompt_ids)
            self._echo_lengths[delta.index] = len(echo)
            text, tokens = echo + text, [*prompt_ids, *tokens]
            logprobs = [None, *(delta.prompt_logprobs or []), *logprobs]
            offsets = self._offsets(prompt_ids, echo)
        if self.asked.logprobs is None:
            return {"text": text, "logprobs": None}
        offsets += [self._echo_lengths.get(delta.index, 0) + offset for offset in delta.offsets]
        return {"text": text, "logprobs": self.logprobs.for_completion(tokens, logprobs, offsets)}

    def _echo(self, number: int, tokens: Sequence[int]) -> str:
        """The prompt as it was written, unless a wrapper has changed it."""
        prompt = self._prompts[number]
        if isinstance(prompt, str) and tokens == self._sent[number].prompt_token_ids:
            return prompt
        return self._tokenizer.decode(tokens)

    def _offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """A tokenizer may have added a first token or a space, so align the two at their ends."""
        reader = Detokenizer(self._tokenizer)
        starts = []
        for token in tokens:
            starts.append(reader.length)
            reader.push(token)
        added = max(reader.length - len(text), 0)
        return [max(start - added, 0) for start in starts]


def completion_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    def prepare(fields: Fields) -> Response:
        body = fields.take(CompletionBody, frontend.defaults.sampling)
        request_id, extensions, prompts = new_id("cmpl-"), fields.rest(), _prompts(body)
        changes: dict[str, Any] = {"structured_outputs": body.constraint()}
        if body.echo and body.logprobs is not None:
            changes["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        usual_limit = (
            None if changes["structured_outputs"] or fields.unlimited else DEFAULT_MAX_TOKENS
        )
        keep = frontend.prompts.to_keep(
            body.truncate_prompt_tokens, usual_limit if body.limit is None else body.limit
        )
        encoded = frontend.prompts.encode(prompts, body.add_special_tokens, keep, fields.abandoned)
        requests = [
            body.to_request(frontend, request_id, tokens, extensions, usual_limit, **changes)
            for tokens in encoded
        ]
        # A prompt that may have been truncated is echoed from its tokens.
        prompts = [e if len(e) == keep else p for p, e in zip(prompts, encoded, strict=True)]
        return CompletionChoices(frontend, body, prompts, requests).reply()

    schema = openapi_body(CompletionBody) | openapi_reply(Completion, Completion)

    @router.post("/v1/completions", openapi_extra=schema)
    async def completions(request: Request) -> Response:
        return await read_body(frontend, request, prepare)

    return router
