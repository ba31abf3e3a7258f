"""The defaults that a model's `generation_config.json` gives to requests."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hookspecs import ConfigError, RequestError, SamplingParams
from hookspecs.validation import convert
from host.common.model_files import read_json

logger = logging.getLogger(__name__)

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
NOT_APPLIED = {
    # Each with the values that have no effect.
    "bad_words_ids": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "suppress_tokens": [],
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


def read_defaults(folder: Path) -> Defaults:
    path = folder / "generation_config.json"
    raw = read_json(path) if path.exists() else {}
    given = {name: value for name, value in raw.items() if value is not None}
    sampling = {name: given[name] for name in SAMPLING if name in given}
    if given.get("do_sample") is False:
        sampling["temperature"] = 0
    try:
        checked = convert(sampling | {"max_tokens": given.get("max_new_tokens")}, SamplingParams)
    except RequestError as error:
        problem = str(error).replace("max_tokens", "max_new_tokens")
        raise ConfigError(f"{path}: {problem}; mend it, or use --generation-config none") from None
    if others := [name for name, idle in NOT_APPLIED.items() if given.get(name, idle) != idle]:
        logger.warning("%s sets %s, which this server does not apply", path, ", ".join(others))
    if sampling or checked.max_tokens:
        shown = sampling | ({"max_tokens": checked.max_tokens} if checked.max_tokens else {})
        logger.info("Defaults from %s: %s", path.name, shown)
    return Defaults(sampling, checked.max_tokens or None)
