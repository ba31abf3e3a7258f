"""Rearranges a conversation's messages so that a chat template renders them all."""

from itertools import takewhile

from host.frontend.traits import Traits, Turn

FILLER = " "
"""The text of a message that only keeps the roles in turn. Some templates refuse an empty one."""


def joined(first: Turn, second: Turn) -> Turn:
    """One message with the texts of both, in the role of the second."""
    keys = [key for key in ("content", "reasoning") if key in first and key in second]
    texts = {key: "\n\n".join(filter(None, [first[key], second[key]])) for key in keys}
    return first | second | texts


def fold_late_systems(turns: list[Turn]) -> list[Turn]:
    """A system message after any other becomes the user's, and joins the user's beside it."""
    leading = leading_systems(turns)
    rest: list[Turn] = []
    was_system = False
    for turn in turns[len(leading) :]:
        is_system = turn["role"] == "system"
        turn = turn | {"role": "user"} if is_system else turn
        if (is_system or was_system) and turn["role"] == rest[-1]["role"] == "user":
            turn = joined(rest.pop(), turn)
        rest.append(turn)
        was_system = is_system
    return [*leading, *rest]


def fit_leading_systems(turns: list[Turn], traits: Traits) -> list[Turn]:
    leading = leading_systems(turns)
    if not leading or traits.two_systems:
        return turns
    system = leading[0] | {"content": "\n\n".join(turn["content"] for turn in leading)}
    rest = turns[len(leading) :]
    if traits.system:
        return [system, *rest]
    if rest and rest[0]["role"] == "user":
        return [joined(system, rest[0]), *rest[1:]]
    return [system | {"role": "user"}, *rest]


def begin_with_user(turns: list[Turn], traits: Traits) -> list[Turn]:
    leading = leading_systems(turns)
    roles = [turn["role"] for turn in turns[len(leading) :]]
    if roles[:1] == ["user"] or (traits.any_start and ("user" in roles or traits.no_user)):
        return turns
    return [*leading, {"role": "user", "content": FILLER}, *turns[len(leading) :]]


def alternate(turns: list[Turn]) -> list[Turn]:
    """The user and the assistant take turns. Calls and results do not count."""
    fitted: list[Turn] = []
    last: int | None = None  # The latest message that counts.
    for turn in turns:
        if turn["role"] in ("user", "assistant") and "tool_calls" not in turn:
            if last is not None and fitted[last]["role"] == turn["role"]:
                if turn["role"] == "user" and last < len(fitted) - 1:
                    fitted.append({"role": "assistant", "content": FILLER})
                else:
                    turn, fitted[last] = joined(fitted[last], turn), {}
            last = len(fitted)
        fitted.append(turn)
    return [*map(_filled, filter(None, fitted[:-1])), *fitted[-1:]]


def _filled(turn: Turn) -> Turn:
    is_empty = turn["role"] == "assistant" and not (turn["content"] or "tool_calls" in turn)
    return turn | {"content": FILLER} if is_empty else turn


def leading_systems(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn["role"] == "system", turns))
