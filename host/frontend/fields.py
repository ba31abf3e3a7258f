"""A request's fields. Each is honoured, refused, or logged as a hint or as unknown."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from hookspecs import RequestError
from hookspecs.validation import convert, log_hint

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=msgspec.Struct)

MAX_LOGGED_NAMES = 256

HINTS = {
    *("client_metadata", "metadata", "safety_identifier", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("max_tool_calls", "service_tier", "store", "verbosity"),
}
"""A reply is right whether or not these are followed, so they are accepted."""

UNSUPPORTED: Mapping[str, Sequence[object]] = {
    # Known fields, each with the values that have no effect. Others are refused, unless the route
    # takes the field.
    "add_generation_prompt": [True],
    "add_special_tokens": [False],
    "allowed_token_ids": [],
    "audio": [],
    "background": [False],
    "bad_words": [[]],
    "best_of": [1],
    "chat_template": [],
    "chat_template_kwargs": [{}],
    "context_management": [[]],
    "continue_final_message": [False],
    "conversation": [],
    "documents": [[]],
    "echo": [False],
    "ebnf": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "grammar": [""],
    "guided_decoding_backend": ["auto", "guidance"],
    "guided_whitespace_pattern": [],
    "include": [[], ["reasoning.encrypted_content"]],  # Reasoning is returned as it is.
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "instructions": [],
    "json_schema": [],
    "length_penalty": [1],
    "logits_processors": [[]],
    "logprob_token_ids": [[]],
    "max_output_tokens": [],
    "mm_processor_kwargs": [{}],
    "modalities": [["text"]],
    "moderation": [],
    "prediction": [],
    "previous_response_id": [],
    "prompt_embeds": [],
    "reasoning": [{}],
    "reasoning_effort": [],
    "regex": [],
    "structural_tag": [],
    "suffix": [""],
    "text": [],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "truncate_prompt_tokens": [],
    "truncation": ["disabled"],
    "truncation_side": ["left"],
    "use_beam_search": [False],
    "web_search_options": [],
}

ALIASES = {
    # Other servers' names for the host's fields.
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "stop_strings": "stop",
}

OTHER_SAMPLERS: Mapping[str, Sequence[object]] = {
    # Other servers' samplers, each with the values that turn it off. They are refused, unless a
    # wrapper has taken them, or a logits processor could read them.
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "epsilon_cutoff": [0],
    "eta_cutoff": [0],
    "mirostat": [0],
    "no_repeat_ngram_size": [0],
    "num_beams": [1],
    "tfs_z": [1],
    "top_a": [0],
    "top_n_sigma": [0, -1],
    "typical_p": [1],
    "xtc_probability": [0],
}


def refuse_fields(given: Mapping[str, Any], harmless: Mapping[str, Sequence[object]]) -> None:
    """Raise for any of these fields that has another value than those listed."""
    for name, value in given.items():
        if name in harmless and value not in harmless[name]:
            raise RequestError(f"{name} is not supported on this route", name)


class Fields:
    """A body's fields, which a route takes. A null one counts as left out."""

    def __init__(
        self,
        given: dict[str, Any],
        logged: set[str],
        abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        self.given = {name: value for name, value in given.items() if value is not None}
        self.abandoned = abandoned
        self.unlimited = False
        """Whether llama.cpp's -1 has asked for a reply of any length."""
        self._logged = logged
        self._understood: set[str] = set()

    def take(self, kind: type[S], defaults: Mapping[str, Any] | None = None) -> S:
        given, names = self.given, kind.__struct_fields__
        own = {name: given.pop(name) for name in names if name in given}
        spelt = self._add_aliases(own, names)
        try:
            return convert({**(defaults or {}), **own}, kind)
        except RequestError as error:
            if error.field not in spelt:
                raise
            alias = spelt[error.field]
            raise RequestError(str(error).replace(error.field, alias, 1), alias) from None

    def _add_aliases(self, own: dict[str, Any], names: Sequence[str]) -> dict[str, str]:
        """Returns the alias that each field came from. Plugins still see the aliases."""
        spelt: dict[str, str] = {}
        for alias, name in ALIASES.items():
            if alias not in self.given or name not in names:
                continue
            self._understood.add(alias)
            if (value := self.given[alias]) == -1 and name == "max_tokens":
                self.unlimited = True
            elif name not in own:
                own[name], spelt[name] = value, alias
            elif own[name] != value:
                problem = f"{alias} means {spelt.get(name, name)}, and the two differ; send one"
                raise RequestError(problem, alias)
        return spelt

    def refuse(self, harmless: Mapping[str, Sequence[object]]) -> None:
        refuse_fields(self.given, harmless)

    def rest(self) -> dict[str, Any]:
        """What the route has not taken, for plugins."""
        self.refuse(UNSUPPORTED)
        for name in self.given:
            if name in HINTS:
                log_hint(name)
            elif name not in UNSUPPORTED and name not in self._understood:
                self._log_once(name[:80])
        return self.given

    def _log_once(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < MAX_LOGGED_NAMES:
            self._logged.add(name)
            logger.info("The field %a is unknown to the host, and left to plugins", name)
