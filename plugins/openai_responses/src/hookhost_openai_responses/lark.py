"""Reads a custom tool's grammar, in the part of Lark that OpenAI's API takes."""

import re
from typing import NamedTuple

import msgspec

STRING = r'"(?:\\.|[^"\\\n])*"'
TOKEN = re.compile(
    rf"""
    (?P<skip>\s+ | (//|\#).* | ->\s*\w+)
  | (?P<range>{STRING}\s*\.\.\s*{STRING})
  | (?P<string>{STRING}(i\b)?)
  | (?P<regex>/(\\.|[^/\\\n])+/[is]*(?!\w))
  | (?P<repeat>[*+?] | \{{\d*,?\d*\}} | ~\s*\d+(\s*\.\.\s*\d+)?)
  | (?P<name>%?[^\W\d][\w.]*)
  | (?P<other>.)
    """,
    re.VERBOSE,
)
IMPORT = re.compile(r"%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]+)\))\s*(//.*)?")

INT, EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
DECIMAL = rf"(?:{INT}\.[0-9]*|\.{INT})"
FLOAT = f"(?:{INT}{EXPONENT}|{DECIMAL}(?:{EXPONENT})?)"
NUMBER = f"(?:{FLOAT}|{INT})"
COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": INT,
    "DECIMAL": DECIMAL,
    "FLOAT": FLOAT,
    "NUMBER": NUMBER,
    "SIGNED_INT": f"[+-]?{INT}",
    "SIGNED_FLOAT": f"[+-]?{FLOAT}",
    "SIGNED_NUMBER": f"[+-]?{NUMBER}",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}
"""The terminals that `%import common` has."""
IGNORED = "%IGNORE"
"""The name under which all `%ignore` lines make one terminal."""


class Name(NamedTuple):
    text: str


class Item(NamedTuple):
    atom: "str | Name | Options"
    """A string is a regex."""
    repeat: str = ""
    """As in a regex."""


Options = list[list[Item]]


def read_lark(grammar: str) -> dict[str, Options]:
    """Each rule and terminal. It raises `ValueError` for what it does not know."""
    rules: dict[str, Options] = {}
    for statement in _statements(grammar):
        if found := IMPORT.fullmatch(statement):
            for name in re.findall(r"\w+", found[1] or found[3]):
                if name not in COMMON:
                    raise ValueError(f"common has no terminal {name}")
                rules[found[2] or name] = [[Item(f"(?:{COMMON[name]})")]]
        else:
            name, options = _Reader(statement).definition()
            if name in rules and name != IGNORED:
                raise ValueError(f"{name} is defined twice")
            rules.setdefault(name, []).extend(options)
    return rules


def _statements(grammar: str) -> list[str]:
    """A line that begins with a bar continues the one before it."""
    statements: list[list[str]] = [[]]
    for line in map(str.strip, re.sub(r"\\\r?\n", " ", grammar).split("\n")):
        if line and not line.startswith(("//", "#")):
            statements += [] if line.startswith("|") else [[]]
            statements[-1].append(line)
    return ["\n".join(lines) for lines in statements if lines]


def whole_regex(regex: str, flags: str = "") -> str:
    """As a group that can stand anywhere in another, and more than once."""
    pieces = re.findall(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\(\?P?<\w+>|.", regex)
    kept = (
        "(?:" if piece.startswith("(?") else piece for piece in pieces if piece not in ("^", "$")
    )
    return f"(?{flags}:{''.join(kept)})"


class _Reader:
    def __init__(self, statement: str) -> None:
        self._statement = statement
        found = ((one.lastgroup, one[0]) for one in TOKEN.finditer(statement.lstrip("?!")))
        self._tokens = [one for one in found if one[0] != "skip"][::-1]

    def definition(self) -> tuple[str, Options]:
        kind, name = self._tokens.pop() if self._tokens else (None, "")
        if name == "%ignore":
            return IGNORED, self._options("")
        if kind != "name" or not name.isidentifier() or not self._takes(":"):
            raise self._unknown()
        return name, self._options("")

    def _options(self, closer: str) -> Options:
        options: Options = [[]]
        while not (self._takes(closer) if closer else not self._tokens):
            if self._takes("|"):
                options.append([])
            else:
                options[-1].append(self._item())
        return options

    def _item(self) -> Item:
        item = Item(self._atom())
        while self._tokens and self._tokens[-1][0] == "repeat":
            text = self._tokens.pop()[1].replace("{,", "{0,")
            counts = ",".join(re.findall(r"\d+", text))
            item = Item(
                [[item]] if item.repeat else item.atom, f"{{{counts}}}" if "~" in text else text
            )
        return item

    def _atom(self) -> str | Name | Options:
        match self._tokens.pop() if self._tokens else None:
            case "name", str(text) if text.isidentifier():
                return Name(text)
            case "string", str(text):
                return f"(?{'i' * text.endswith('i')}:{_escaped(text.removesuffix('i'))})"
            case "range", str(text):
                return f"[{'-'.join(map(_escaped, re.findall(STRING, text)))}]"
            case "regex", str(text):
                regex, _, flags = text[1:].rpartition("/")
                return whole_regex(regex, flags)
            case _, "(":
                return self._options(")")
            case _, "[":
                return [*self._options("]"), []]
        raise self._unknown()

    def _takes(self, text: str) -> bool:
        if found := self._tokens[-1:] == [("other", text)]:
            self._tokens.pop()
        return found

    def _unknown(self) -> ValueError:
        return ValueError(
            f"{self._statement[:100]!r} is malformed, or uses Lark that is unsupported"
        )


def _escaped(quoted: str) -> str:
    text = msgspec.json.decode(quoted, type=str)
    return re.sub(r"[^0-9A-Za-z]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)
