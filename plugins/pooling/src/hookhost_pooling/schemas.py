"""The routes' bodies and replies: OpenAI's for embeddings, and vLLM's for reranking and scores."""

from typing import Any, Literal

from msgspec import Struct

from hookhost_pooling.settings import EmbedSettings, Settings
from hookspecs import RequestError
from hookspecs.generate import Length, TokenId

Inputs: Any = str | list[str | TokenId | list[TokenId]]


def each_input(given: str | list[Any], field: str) -> list[str | list[int]]:
    """A text, token ids, or a list of either."""
    if isinstance(given, str) or (given and all(isinstance(one, int) for one in given)):
        return [given]
    if any(isinstance(one, int) for one in given):
        raise RequestError(f"{field} mixes token ids with whole inputs", field)
    return given


class Text(Struct, frozen=True):
    text: str


def each_text(given: str | list[str] | list[str | Text]) -> list[str]:
    many = [given] if isinstance(given, str) else given
    return [one if isinstance(one, str) else one.text for one in many]


class EmbeddingsBody(EmbedSettings, frozen=True, kw_only=True):
    input: Inputs
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"


class RerankBody(Settings, frozen=True, kw_only=True):
    query: str
    documents: list[str | Text]
    model: str | None = None
    top_n: Length | None = None
    return_documents: bool = True


class ScoreBody(Settings, frozen=True, kw_only=True):
    queries: str | list[str] | None = None
    documents: str | list[str] | None = None
    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    model: str | None = None

    def texts(self, name: str, older_name: str) -> tuple[str, list[str]]:
        """The name under which they were sent, and the texts."""
        given = [one for one in (name, older_name) if getattr(self, one) is not None]
        if len(given) != 1:
            raise RequestError(f"give either {name} or {older_name}", name)
        return given[0], each_text(getattr(self, given[0]))


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embedding(Struct, kw_only=True):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str
    """As base64, it is little-endian float32."""


class Scored(Struct, kw_only=True):
    object: Literal["score"] = "score"
    index: int
    score: float


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Text | None = None


class Reply(Struct, kw_only=True):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    usage: Usage


class EmbeddingsReply(Reply, kw_only=True):
    data: list[Embedding]


class ScoreReply(Reply, kw_only=True):
    data: list[Scored]


class RerankReply(Reply, kw_only=True):
    results: list[Ranked]
