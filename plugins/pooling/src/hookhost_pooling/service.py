"""Embeds and scores through the engine, for the routes and for `LLM`."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hookhost_pooling.inputs import Input, InputReader, Tokens, TooLong, groups
from hookhost_pooling.recipe import read_recipe
from hookhost_pooling.settings import PROMPT_TOKENS, RAW, EmbedSettings, Settings
from hookspecs import (
    ApiContext,
    ConfigError,
    ContextLengthError,
    GenerateRequest,
    RequestError,
    SamplingParams,
)

Vector = NDArray[np.float32]

PLUGIN = "pooling"
PROMPT_ONLY = SamplingParams(max_tokens=0)
QUERY_PROMPTS, DOCUMENT_PROMPTS = ["query"], ["document", "passage", "corpus"]


def unit(vector: Vector) -> Vector:
    return vector / np.float32(max(np.sqrt(np.square(vector).sum()), 1e-12))


SIMILARITIES: dict[str, Callable[[Vector, Vector], Any]] = {
    "cosine": lambda a, b: (unit(a) * unit(b)).sum(),
    "dot": lambda a, b: (a * b).sum(),
    "dot_product": lambda a, b: (a * b).sum(),
    "euclidean": lambda a, b: -np.sqrt(np.square(a - b).sum()),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}


class Pooled(NamedTuple):
    vector: Vector
    token_ids: list[int]
    cached_tokens: int


class Score(NamedTuple):
    score: float
    token_ids: list[int]


class Call(NamedTuple):
    settings: Settings
    extensions: Mapping[str, Any]
    """The fields that are left for other plugins."""
    field: str
    """What the caller has named its texts."""


class Service:
    def __init__(self, api: ApiContext) -> None:
        self._api, self._recipe = api, read_recipe(api.model_dir)
        if self._recipe.message and not api.chat_template.source:
            raise ConfigError("the model reads its texts through a chat template, and has none")
        seqs = api.config.max_num_seqs
        # Enough to fill the next step, and few enough that a later call soon has its turn.
        self._at_once = seqs + min(seqs, api.config.max_queued_requests)

    async def embed(self, inputs: Sequence[str | list[int]], call: Call) -> list[Pooled]:
        if self._recipe.scores:
            raise RequestError(
                "this model is a cross-encoder, which scores pairs of texts; use /v1/rerank or "
                "/score, or serve an embedding model",
                "model",
            )
        return await self._pool(await self._tokenize(inputs, call), call)

    async def score(
        self, queries: Sequence[str], documents: Sequence[str], call: Call
    ) -> list[Score]:
        """One query goes with every document, and several go with one each."""
        if len(queries) not in (1, len(documents)):
            problem = f"there are {len(queries)} queries for {len(documents)} documents"
            raise RequestError(f"{problem}; give one, or one for each", call.field)
        if not documents:
            return []
        times = len(documents) // len(queries)
        if self._recipe.scores:
            pairs = list(zip([*queries] * times, documents, strict=True))
            results = await self._pool(await self._tokenize(pairs, call), call)
            return [Score(float(one.vector[0]), one.token_ids) for one in results]
        tokens = await self._tokenize(queries, call._replace(field="query"), QUERY_PROMPTS)
        tokens += await self._tokenize(documents, call, DOCUMENT_PROMPTS)
        results = await self._pool(tokens, call)
        similarity = SIMILARITIES[self._recipe.model.similarity_fn_name or "cosine"]
        return [
            Score(float(similarity(query.vector, other.vector)), query.token_ids + other.token_ids)
            for query, other in zip(
                results[: len(queries)] * times, results[len(queries) :], strict=True
            )
        ]

    def _prompt(self, name: str | None, preferred: Sequence[str]) -> str:
        prompts, default = self._recipe.model.prompts, self._recipe.model.default_prompt_name
        if name is not None and name not in prompts:
            known = ", ".join(map(repr, prompts)) or "none"
            raise RequestError(
                f"the model has no prompt {name!r:.100}; it has {known}", "prompt_name"
            )
        if name is None:
            name = next((one for one in preferred if one in prompts), default)
        return prompts.get(name or "") or ""

    async def _tokenize(
        self, inputs: Sequence[Input], call: Call, prompts: Sequence[str] = ()
    ) -> list[Tokens]:
        """All of them, so that a call is refused before any of it has been computed."""
        settings, context = call.settings, self._api.config.max_model_len or 0
        if settings.truncate_prompt_tokens == 0:
            problem = "truncate_prompt_tokens 0 would keep nothing; -1 keeps as many as fit"
            raise RequestError(problem, "truncate_prompt_tokens")
        prompt = self._prompt(settings.prompt_name, prompts)
        reader = InputReader(self._api, self._recipe, settings, prompt)
        tokens: list[Tokens] = []
        try:
            for group in groups(inputs):
                await asyncio.to_thread(tokens.extend, reader.encode(group))
        except TooLong as error:
            size, needed = error.args
            advice = "shorten it, or set truncate_prompt_tokens to -1"
            problem = f"{call.field}[{len(tokens)}] has {size}; {advice}"
            raise ContextLengthError(problem, call.field, needed, context) from None
        for index, one in enumerate(tokens):
            if not one.ids:
                raise RequestError(f"{call.field}[{index}] is empty", call.field)
        return tokens

    async def _pool(self, tokens: Sequence[Tokens], call: Call) -> list[Pooled]:
        results: dict[int, Pooled] = {}
        waiting = enumerate(tokens)

        async def work() -> None:
            for index, one in waiting:
                try:
                    results[index] = await self._pool_one(one, call)
                except RequestError as error:
                    if error.field == "prompt":
                        problem = f"{call.field}[{index}]: {str(error).removeprefix('prompt: ')}"
                        error.field, error.args = call.field, (problem,)
                    raise

        workers = [asyncio.create_task(work()) for _ in tokens[: self._at_once]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
        return [results[index] for index in range(len(tokens))]

    async def _pool_one(self, tokens: Tokens, call: Call) -> Pooled:
        settings = call.settings
        dimensions = normalize = None
        if isinstance(settings, EmbedSettings):
            dimensions, normalize = settings.dimensions, settings.normalize
        raw = normalize is False or not settings.use_activation
        request = GenerateRequest(
            request_id="pool",
            prompt_token_ids=tokens.ids,
            token_type_ids=tokens.type_ids,
            pooling=PLUGIN,
            sampling=PROMPT_ONLY,
            priority=settings.priority,
            cache_salt=settings.cache_salt,
            session_id=settings.session_id,
            session_final=settings.session_final,
            extensions={**call.extensions, PROMPT_TOKENS: tokens.prompt_tokens, RAW: raw},
        )
        async with aclosing(self._api.generate(request)) as outputs:
            *_, output = [output async for output in outputs]
        if output.finish_reason == "abort":
            raise RequestError("a pause has aborted the request; send it again", status=503)
        if output.pooled is None:
            raise RequestError("a plugin's wrapper has dropped the request's vector", status=500)
        vector = np.array(output.pooled, np.float32)
        if not np.isfinite(vector).all():
            raise RequestError("the model's result is not finite; try --dtype float32", status=500)
        if (dimensions or 0) > len(vector):
            problem = f"dimensions is {dimensions}, and this model's vectors have {len(vector)}"
            raise RequestError(problem, "dimensions")
        vector = vector[:dimensions]
        if normalize or (dimensions and not raw):
            vector = unit(vector)
        return Pooled(vector, tokens.ids, output.cached_tokens)


def best_first(scores: Sequence[Score], top_n: int | None) -> list[int]:
    """Of equal scores, the earlier comes first. A `top_n` of 0 keeps all, as None does."""
    return sorted(range(len(scores)), key=lambda index: -scores[index].score)[: top_n or None]
