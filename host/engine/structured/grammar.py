"""Converts constraints to llguidance's Lark dialect, the only form that the engine takes."""

import re
from typing import Any

import msgspec
from llguidance import regex_to_lark

from hookspecs import RequestError, StructuredOutputs
from hookspecs.lark import json_rule, literal
from hookspecs.validation import describe
from host.engine.structured.trial import INCLUDE

FIELD = "structured_outputs"
MAX_GRAMMAR_BYTES = 2**20

DETAILS = re.compile(r"<non-verbose/>|<backtrace>|\n +\d+ \| ")
ONE_OF = re.compile("oneOf constraints are not supported.*")
ONE_OF_ADVICE = "a value could match several options of a oneOf; write anyOf in its place"
PLACE = re.compile(r"at (\d+)\(\d+\)")


def to_lark(constraint: StructuredOutputs) -> str:
    try:
        if constraint.grammar is not None:
            _require_short(constraint.grammar)
            return INCLUDE + literal(constraint.grammar)
        lark = _lark(constraint)
    except RequestError:
        raise
    except msgspec.DecodeError as error:
        raise refusal(f"the schema is not a JSON object: {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise refusal(describe(error)) from None
    _require_short(lark)
    return lark


def refusal(reason: str, lark: str = "") -> RequestError:
    """The reason alone. llguidance appends details, such as the whole grammar."""
    reason = ONE_OF.sub(ONE_OF_ADVICE, " ".join(DETAILS.split(reason)[0].split()))
    if place := PLACE.match(reason):  # A comment above a rule says whose it is.
        above = "".join(lark.split("\n")[: int(place[1]) - 1][-1:])
        reason = above[3:] + reason[place.end() :] if above.startswith("// ") else reason
    if len(reason) > 400:
        reason = f"{reason[:200]} ... {reason[-200:]}"
    return RequestError(f"the constraint cannot be enforced: {reason}", FIELD)


def _lark(constraint: StructuredOutputs) -> str:
    if constraint.regex is not None:
        return f"start: /{regex_to_lark(constraint.regex or '()', 'dw')}/"
    if constraint.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, constraint.choice))
    schema = {"type": "object"} if constraint.json is None else constraint.json
    if isinstance(schema, str):
        schema = msgspec.json.decode(schema, type=dict[str, Any])
    return f"// the schema\nstart: {json_rule(schema)}"


def _require_short(grammar: str) -> None:
    if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
        problem = f"the constraint takes {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}"
        raise RequestError(problem, FIELD)
