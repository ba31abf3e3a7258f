"""Makes a `ChatFormat` from a description of a model's markers. Since API 1.1."""

from hookspecs.formats.description import CallFormat, Reasoning
from hookspecs.formats.format import Format, find_calls, find_reasoning
from hookspecs.formats.json_arguments import Json
from hookspecs.formats.literals import Literals
from hookspecs.formats.tags import Tags

__all__ = [
    "CallFormat",
    "Format",
    "Json",
    "Literals",
    "Reasoning",
    "Tags",
    "find_calls",
    "find_reasoning",
]
