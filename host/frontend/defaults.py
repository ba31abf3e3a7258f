"""The defaults that a model's `generation_config.json` gives to requests."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hookspecs import ConfigError, RequestError, SamplingParams
from hookspecs.model_files import read_json
from hookspecs.validation import convert

logger = logging.getLogger(__name__)

SAMPLING = {
    # The keys that apply, and the request fields that they are defaults of.
    "bad_words_ids": "bad_words_ids",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "repetition_penalty": "repetition_penalty",
    "stop_strings": "stop",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
HARMLESS = re.compile(
    r"_.*|.*_token_id|output_.*|return_.*|.*cache.*|.*compile.*|.*assistant.*|do_sample"
    r"|transformers_version"
)
"""Keys that are applied elsewhere, or that cannot change a reply."""
NEUTRAL = {
    # Values that have no effect, apart from 0, false and empty ones.
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "length_penalty": 1,
    "max_length": 20,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
}


@dataclass(frozen=True)
class Defaults:
    sampling: dict[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None

    def limit(self, usual: int | None, room: int, least: int) -> int | None:
        """`max_tokens` for a request that has none: the model's default, or else `usual`."""
        default = self.max_tokens or usual
        return default and max(min(max(default, least), room), 1)


def read_defaults(folder: Path, built_in: bool = True) -> Defaults:
    """An engine that is not the `built_in` one may refuse bad words, so it gets none."""
    applied = SAMPLING.keys() - (() if built_in else {"bad_words_ids"})
    path = folder / "generation_config.json"
    raw = read_json(path) if path.exists() else {}
    given = {name: value for name, value in raw.items() if value not in (None, [])}
    sampling = {SAMPLING[name]: value for name, value in given.items() if name in applied}
    if given.get("do_sample") is False:
        sampling["temperature"] = 0
    try:
        checked = convert({"max_tokens": None} | sampling, SamplingParams)
        if "" in ([checked.stop] if isinstance(checked.stop, str) else checked.stop):
            raise RequestError("stop: one is empty", "stop")
    except RequestError as error:
        key = next(key for key, name in SAMPLING.items() if name == error.field)
        problem = str(error).replace(SAMPLING[key], key, 1)
        raise ConfigError(f"{path}: {problem}; mend it, or use --generation-config none") from None
    sampling.pop("max_tokens", None)
    others = [
        name
        for name, value in given.items()
        if value
        and value != NEUTRAL.get(name)
        and not (name in applied or HARMLESS.fullmatch(name))
    ]
    if others:
        logger.warning("%s sets %s, which this server does not apply", path, ", ".join(others))
    if sampling or checked.max_tokens:
        shown = sampling | ({"max_tokens": checked.max_tokens} if checked.max_tokens else {})
        logger.info("Defaults from %s: %s", path.name, shown)
    return Defaults(sampling, checked.max_tokens or None)
