"""Finds the id that Claude Code gives a conversation."""

import re
from collections.abc import Mapping
from typing import Any

from hookspecs.generate import MAX_SESSION_ID

IN_USER_ID = re.compile(r'(?:"session_id": ?"|_session_)([\w-]+)')
"""`metadata.user_id` is JSON, or in older versions, several ids with `_` between them."""


def session_fields(headers: Mapping[str, str], body: Mapping[str, Any]) -> dict[str, str]:
    """A subagent has its parent's id and a conversation of its own, so it gets its own session."""
    match body:
        case {"session_id": given} if given:
            return {}
        case {"metadata": {"user_id": str(user)}} if found := IN_USER_ID.search(user):
            session = found[1]
        case _:
            session = ""
    if not (session := headers.get("x-claude-code-session-id", session)):
        return {}
    ids = filter(None, [session, headers.get("x-claude-code-agent-id")])
    return {"session_id": "/".join(ids)[-MAX_SESSION_ID:]}
