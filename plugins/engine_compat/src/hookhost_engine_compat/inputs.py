"""A request, as the prompt and the sampling parameters that vLLM's `generate` takes."""

import sys
from enum import Enum
from types import SimpleNamespace
from typing import Any

import msgspec

from hookspecs import GenerateRequest, RequestError, SamplingParams

HOST_FIELDS = {"stop", "skip_special_tokens", "include_stop_str_in_output"}
"""These act on text, which the host makes."""

ENGINE_FIELDS = {
    "n",
    "max_tokens",
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "seed",
    "stop_token_ids",
    "ignore_eos",
    "logprobs",
    "prompt_logprobs",
}
"""A field in neither set is refused, unless it is at its default."""

DEFAULTS = SamplingParams()


class RequestOutputKind(Enum):
    CUMULATIVE = 0


def engine_prompt(request: GenerateRequest) -> dict[str, Any]:
    # "type" marks the prompt as needing no rendering.
    prompt = {"type": "token", "prompt_token_ids": list(request.prompt_token_ids)}
    return prompt if request.cache_salt is None else {**prompt, "cache_salt": request.cache_salt}


def engine_params(request: GenerateRequest) -> Any:
    """vLLM's `SamplingParams` if the engine has imported vLLM, or else an object like it."""
    fields: dict[str, Any] = _sampling_fields(request.sampling) | {
        "stop": [],
        "detokenize": False,
        "extra_args": _extra_args(request),
    }
    if vllm := sys.modules.get("vllm"):
        return vllm.SamplingParams(**fields)
    return SimpleNamespace(**fields, output_kind=RequestOutputKind.CUMULATIVE)


def _sampling_fields(sampling: SamplingParams) -> dict[str, Any]:
    fields = msgspec.structs.asdict(sampling)
    for name in sorted(fields.keys() - ENGINE_FIELDS - HOST_FIELDS):
        if fields[name] != getattr(DEFAULTS, name, None):
            raise RequestError(f"{name} needs the built-in engine", name)
    return {name: fields[name] for name in ENGINE_FIELDS} | {
        "max_tokens": sampling.max_tokens or 1,  # vLLM refuses 0, so one is made and discarded.
        "seed": 2**63 - 1 if sampling.seed == -1 else sampling.seed,  # To vLLM, -1 is no seed.
        "logit_bias": dict(sampling.logit_bias) or None,
        "stop_token_ids": list(sampling.stop_token_ids),
    }


def _extra_args(request: GenerateRequest) -> dict[str, Any] | None:
    transfer = request.extensions.get("kv_transfer_params")
    if transfer is None:
        return None
    if not isinstance(transfer, dict):
        raise RequestError("kv_transfer_params must be an object", "kv_transfer_params")
    return {"kv_transfer_params": dict(transfer)}
