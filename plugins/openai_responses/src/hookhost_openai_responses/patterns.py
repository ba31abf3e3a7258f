"""Turns a custom tool's grammar into the `pattern` of a JSON Schema.

A model writes a call's text in its own format: with JSON's escapes, between tags, or in quotes.
Every chat format can hold a string to a pattern, and none could hold it to a nested grammar.
"""

from hookhost_openai_responses.lark import IGNORED, Item, Name, Options, read_lark, whole_regex

MAX_GRAMMAR = 2**16
MAX_EXPANDED = 2**17
"""Characters, over all the places at which a rule is written out."""
LEAST_DEPTH, MOST_DEPTH = 2, 8
"""A rule that holds itself is nested as deep as fits, within these bounds."""


class TooLarge(ValueError):
    pass


def to_pattern(syntax: str, grammar: str) -> str:
    """It never allows more than the grammar does. It raises `ValueError` if there is none."""
    if len(grammar) > MAX_GRAMMAR:
        raise ValueError(f"it has {len(grammar)} characters, and the limit is {MAX_GRAMMAR}")
    try:
        return f"^{whole_regex(grammar) if syntax == 'regex' else _expand(read_lark(grammar))}$"
    except RecursionError:
        raise ValueError("its rules or brackets are nested too deep") from None


def _expand(rules: dict[str, Options]) -> str:
    known: dict[str, str | None] = {}
    for depth in range(MOST_DEPTH + 1):
        deeper = _Expansion(rules, known)
        try:
            deeper.rule("start")
        except TooLarge:
            if depth <= LEAST_DEPTH:
                raise
            break
        if deeper.done == known:
            break
        known = deeper.done
    if (regex := known["start"]) is None:
        raise ValueError("no text matches it")
    return regex + (f"{known[IGNORED]}*" if known.get(IGNORED) else "")


class _Expansion:
    """Writes each rule as a regex, or as None if no text matches it.

    Where a rule is reached from within itself, it stands for what the `shallower` one made of it.
    """

    def __init__(self, rules: dict[str, Options], shallower: dict[str, str | None]) -> None:
        self.done: dict[str, str | None] = {}
        self._rules, self._shallower = rules, shallower
        self._room = MAX_EXPANDED

    def rule(self, name: str) -> str | None:
        if name not in self._rules:
            raise ValueError(f"{name} is not defined")
        if name not in self.done:
            self.done[name] = self._shallower.get(name)
            self.done[name] = self._options([_without_loops(name, self._rules[name])], name)
        self._room -= len(self.done[name] or "")
        if self._room < 0:
            raise TooLarge("it is too large once its rules are written out")
        return self.done[name]

    def _options(self, options: Options, owner: str) -> str | None:
        rows = [[self._item(item, owner) for item in items] for items in options]
        texts = ["".join(filter(None, row)) for row in rows if None not in row]
        return f"(?:{'|'.join(texts)})" if texts else None

    def _item(self, item: Item, owner: str) -> str | None:
        atom, repeat = item
        if isinstance(atom, list):
            regex = self._options(atom, owner)
        else:
            regex = self.rule(atom.text) if isinstance(atom, Name) else atom
            is_token = not isinstance(atom, Name) or atom.text.isupper()
            if regex and is_token and IGNORED in self._rules and not owner.isupper():
                regex = f"(?:{self.rule(IGNORED)}*{regex})"
        if regex is None:
            return "" if repeat.startswith(("*", "?", "{0")) else None
        return regex + repeat


def _without_loops(name: str, options: Options) -> list[Item]:
    """A rule that begins or ends with itself is a repetition, which needs no limit on its depth."""
    itself = [Item(Name(name))]
    after = [items[1:] for items in options if items[:1] == itself]
    others = [items for items in options if items[:1] != itself]
    before = [items[:-1] for items in others if items[-1:] == itself]
    middle = [items for items in others if items[-1:] != itself]
    return [Item(before, "*"), Item(middle), Item(after, "*")]
