"""Prompts and requests for the tiny checkpoints."""

import random
from collections.abc import Sequence
from typing import Any

from hookspecs.generate import GenerateRequest, SamplingParams


def random_prompt(length: int, seed: int | str = 0, vocab: int = 259) -> list[int]:
    """The same for the same length and seed. It holds no special token."""
    return random.Random(f"{length} {seed}").choices(range(3, vocab), k=length)


def make_request(prompt: Sequence[int], name: str = "r", **fields: Any) -> GenerateRequest:
    """Keywords are fields of the request, or of its `SamplingParams`."""
    own = {key: fields.pop(key) for key in GenerateRequest.__struct_fields__ if key in fields}
    return GenerateRequest(
        request_id=name, prompt_token_ids=prompt, sampling=SamplingParams(**fields), **own
    )
