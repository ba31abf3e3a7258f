"""Reads a request's body. Each field is honoured, refused, or, if nobody knows it, logged."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from fastapi import Request

from hookspecs import RequestError
from host.api.middleware.refusals import BODY
from host.api.routes.sessions import session_fields
from host.common.thread_pools import SizedPools
from host.common.validation import MAX_NESTING, convert, require_shallow
from host.frontend.frontend import Frontend

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=msgspec.Struct)
T = TypeVar("T")

LARGE_BODY = 2**18
MAX_BRACKETS = 10**6
MAX_LOGGED_NAMES = 256

LABELS = {"metadata", "prompt_cache_key", "safety_identifier", "user"}
"""These say who asks, and not what."""

UNSUPPORTED: Mapping[str, Sequence[object]] = {
    # Known fields, each with the values that ask for nothing. A route may take some of them.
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
        self.given = given
        self._logged = logged

    def take(self, kind: type[S], defaults: Mapping[str, Any] | None = None) -> S:
        given = self.given
        own = {name: given.pop(name) for name in kind.__struct_fields__ if name in given}
        return convert({**(defaults or {}), **own}, kind)

    def rest(self) -> dict[str, Any]:
        """What the route has not taken, for plugins."""
        for name, value in self.given.items():
            if name in UNSUPPORTED:
                if value not in UNSUPPORTED[name]:
                    raise RequestError(f"{name} is not supported on this route", name)
            elif name not in LABELS:
                self._log_once(name[:80])
        return self.given

    def _log_once(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < MAX_LOGGED_NAMES:
            self._logged.add(name)
            logger.info("The field %a is unknown to the host, and left to plugins", name)


class BodyReader:
    def __init__(self, frontend: Frontend) -> None:
        self._model_name = frontend.model_name
        self._pools = SizedPools(LARGE_BODY)
        self._logged: set[str] = set()

    async def read(self, request: Request, prepare: Callable[[Fields], T]) -> T:
        """Parse the body and `prepare` it on a thread, so that other clients' streams go on."""
        data = await request.body()
        job = self._pools.submit(len(data), lambda: prepare(self._parse(request, data)))
        return await asyncio.wrap_future(job)

    def _parse(self, request: Request, data: bytes) -> Fields:
        brackets = data.count(b"[") + data.count(b"{")
        if brackets > MAX_BRACKETS:  # Parsing holds the GIL.
            raise RequestError(f"the body's JSON has more than {MAX_BRACKETS} opening brackets")
        try:
            body = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError) as error:
            raise RequestError(f"the body is not a JSON object: {error}") from None
        except RecursionError:
            raise RequestError(f"the body's JSON is nested more than {MAX_NESTING} deep") from None
        request.scope[BODY] = body
        given = {name: value for name, value in body.items() if value is not None}
        if brackets > MAX_NESTING:
            for name, value in given.items():
                require_shallow(name, value)
        if isinstance(given.get("model"), str):
            require_model(given["model"] or self._model_name, self._model_name)
        return Fields(
            given | session_fields(request.headers, given.get("session_id")), self._logged
        )


def require_model(asked: str, served: str) -> None:
    if asked != served:
        raise RequestError(f"the model {asked!r} is not served here; {served!r} is", "model", 404)
