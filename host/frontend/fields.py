"""A request's fields. Each is honoured, refused, or logged as unknown."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from hookspecs import RequestError
from hookspecs.validation import convert

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=msgspec.Struct)

MAX_LOGGED_NAMES = 256

LABELS = {"metadata", "prompt_cache_key", "safety_identifier", "user"}
"""These only identify the caller, so they are accepted and not logged."""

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
    "max_output_tokens": [],
    "max_tool_calls": [],
    "mm_processor_kwargs": [{}],
    "modalities": [["text"]],
    "moderation": [],
    "prediction": [],
    "previous_response_id": [],
    "prompt_cache_options": [{}],
    "prompt_cache_retention": ["in_memory", "in-memory"],
    "prompt_embeds": [],
    "reasoning": [{}],
    "reasoning_effort": [],
    "regex": [],
    "service_tier": ["auto", "default"],
    "store": [False],
    "structural_tag": [],
    "suffix": [""],
    "text": [],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "truncate_prompt_tokens": [],
    "truncation": ["disabled"],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "web_search_options": [],
}


class Fields:
    """A body's fields, which a route takes. A null one counts as left out."""

    def __init__(self, given: dict[str, Any], logged: set[str]) -> None:
        self.given = {name: value for name, value in given.items() if value is not None}
        self._logged = logged

    def take(self, kind: type[S], defaults: Mapping[str, Any] | None = None) -> S:
        given = self.given
        own = {name: given.pop(name) for name in kind.__struct_fields__ if name in given}
        return convert({**(defaults or {}), **own}, kind)

    def refuse(self, harmless: Mapping[str, Sequence[object]]) -> None:
        """Raise for any of these fields that has another value than those listed."""
        for name, value in self.given.items():
            if name in harmless and value not in harmless[name]:
                raise RequestError(f"{name} is not supported on this route", name)

    def rest(self) -> dict[str, Any]:
        """What the route has not taken, for plugins."""
        self.refuse(UNSUPPORTED)
        for name in self.given:
            if name not in UNSUPPORTED and name not in LABELS:
                self._log_once(name[:80])
        return self.given

    def _log_once(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < MAX_LOGGED_NAMES:
            self._logged.add(name)
            logger.info("The field %a is unknown to the host, and left to plugins", name)
