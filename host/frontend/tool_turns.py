"""Fits a conversation's tool calls and results to a chat template, or turns them into text."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec

from hookspecs import ChatFormat, ToolCall
from host.frontend.traits import SHORT_ID, Traits, Turn
from host.frontend.turns import joined, leading_systems

TOOLS_NOTE = """You can call these functions:
{functions}

To call one, reply in this form:
{example}
You will then be told what it returned."""
RESULTS_NOTE = "If that is enough, answer me now in plain words."  # Or small models call again.


def with_note(turns: list[Turn], tools: Sequence[Mapping[str, Any]], example: str) -> list[Turn]:
    """With the tools listed in the system message."""
    functions = "\n".join(_to_json(tool["function"]) for tool in tools)
    note = TOOLS_NOTE.format(functions=functions, example=example)
    leading = leading_systems(turns)
    system = (
        joined(leading[-1], {"content": note}) if leading else {"role": "system", "content": note}
    )
    return [*leading[:-1], system, *turns[len(leading) :]]


def gather_results(turns: list[Turn]) -> list[Turn]:
    """Each result follows its call at once. A message that came between them follows the result."""
    groups: list[list[Turn]] = []
    latest: list[Turn] = []  # The assistant's last message with calls, and their results.
    unanswered: set[str] = set()
    for turn in turns:
        if turn["role"] == "tool" and (turn.get("tool_call_id") in unanswered):
            unanswered.remove(turn["tool_call_id"])
            latest.append(turn)
        elif turn["role"] == "tool" and groups and groups[-1] is latest:
            latest.append(turn)
        else:
            groups.append([turn])
            if "tool_calls" in turn:
                latest, unanswered = groups[-1], {call["id"] for call in turn["tool_calls"]}
    return [turn for group in groups for turn in group]


def fit_calls(turns: list[Turn], traits: Traits) -> list[Turn]:
    """For a template that writes calls."""
    groups: list[list[Turn]] = []
    for turn in turns:
        if turn["role"] == "tool" and groups and "tool_calls" in groups[-1][0]:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    fitted: list[Turn] = []
    for first, *results in groups:
        if "tool_calls" in first:
            fitted += (_fit_fields(turn, traits) for turn in _split(first, results, traits))
        elif first["role"] == "tool" and not (traits.lone_results and traits.any_call_id):
            fitted.append({"role": "user", "content": _told(first, {})})
        else:
            fitted.append(first)
    return fitted


def _split(turn: Turn, results: list[Turn], traits: Traits) -> Iterator[Turn]:
    calls, bare = turn["tool_calls"], {"role": "assistant", "content": ""}
    if turn["content"].strip() and not traits.text_with_calls:
        yield {key: value for key, value in turn.items() if key != "tool_calls"}
        turn = bare
    if traits.several_calls:
        yield from (turn | {"tool_calls": calls}, *results)
        return
    places = {call["id"]: place for place, call in enumerate(calls)}
    theirs: list[list[Turn]] = [[] for _ in calls]
    for place, result in enumerate(results):  # By position, if the ids do not tell.
        by_id = places.get(result.get("tool_call_id")) if len(places) == len(calls) else None
        theirs[min(place, len(calls) - 1) if by_id is None else by_id].append(result)
    for call, own in zip(calls, theirs, strict=True):
        yield from (turn | {"tool_calls": [call]}, *own)
        turn = bare


def _fit_fields(turn: Turn, traits: Traits) -> Turn:
    def fit_id(id: str) -> str:
        is_fit = traits.any_call_id or (len(id) == len(SHORT_ID) and id.isalnum())
        return id if is_fit else hashlib.sha256(id.encode()).hexdigest()[: len(SHORT_ID)]

    def fit_call(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if not traits.object_arguments:
            function = function | {"arguments": _to_json(function["arguments"])}
        return call | {"id": fit_id(call["id"]), "function": function}

    if turn["role"] == "tool":
        return turn | {"tool_call_id": fit_id(turn.get("tool_call_id", ""))}
    return (
        turn | {"tool_calls": [*map(fit_call, turn["tool_calls"])]}
        if "tool_calls" in turn
        else turn
    )


def calls_as_text(turns: list[Turn], format: ChatFormat, keep_results: bool) -> list[Turn]:
    """Calls become the assistant's text, and unless they are kept, results become the user's."""
    names = {c["id"]: c["function"]["name"] for turn in turns for c in turn.get("tool_calls", ())}
    plain: list[Turn] = []
    for _, group in groupby(turns, key=lambda turn: turn["role"] in ("tool", "user")):
        run = list(group)
        if not keep_results and any(turn["role"] == "tool" for turn in run):
            note = ["", RESULTS_NOTE] if run[-1]["role"] == "tool" else []
            texts = [_told(turn, names) for turn in run]
            plain.append({"role": "user", "content": "\n".join([*texts, *note])})
        else:
            plain += (_with_written_calls(turn, format) for turn in run)
    return plain


def _told(turn: Turn, names: Mapping[str | None, str]) -> str:
    if turn["role"] == "user":
        return f"\n{turn['content']}"
    return f"{names.get(turn.get('tool_call_id'), 'The call')} returned: {turn['content']}"


def _with_written_calls(turn: Turn, format: ChatFormat) -> Turn:
    turn = dict(turn)
    calls = [ToolCall(**call["function"]) for call in turn.pop("tool_calls", ())]
    texts = [turn["content"], format.write(calls) if calls else ""]
    return turn | {"content": "\n".join(filter(None, texts))}


def _to_json(value: object) -> str:
    """With a space after each separator, as models have seen it."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
