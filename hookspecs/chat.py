"""What `api.chat` streams, and how a chat format reads and constrains a model's reply."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from msgspec import Meta, Struct

from hookspecs.generate import FinishReason, GenerateRequest

ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]+$(?!\n)", max_length=128)]


class Part(NamedTuple):
    """A piece of a reply. Neighbouring parts of one kind continue each other, except calls."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    """For a call, the function's name. Its arguments follow, as pieces of a JSON object."""


class Usage(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    cached_tokens: int = 0
    """Of the prompt's tokens, those that did not have to be computed."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    """Of the output's tokens, those that were reasoning."""
    accepted_prediction_tokens: int = 0
    """Of the tokens of the request's `prediction`, those that the reply holds."""
    rejected_prediction_tokens: int = 0


class ChatOutput(Struct, frozen=True, kw_only=True):
    """What is new since the previous output. The first says only that the request was accepted."""

    request: GenerateRequest
    """As the wrappers left it. Its `call_id` is unique, and can serve as the reply's id."""
    usage: Usage
    """The totals so far."""
    parts: Sequence[Part] = ()
    finish_reason: FinishReason | None = None
    """Set on the last output."""
    stop_reason: str | int | None = None
    """The stop string or the caller's stop token, if one ended the reply."""
    extensions: Mapping[str, Any] = {}
    """Fields that plugins add to the top level of the reply."""


class ChatTemplate(Protocol):
    """The model's chat template, or that of `--chat-template`."""

    @property
    def source(self) -> str:
        """Its Jinja text. Empty if the model has no template."""

    @property
    def added_tokens(self) -> Mapping[str, int]:
        """The ids of the tokenizer's added tokens, special or not, by their text."""

    def probe(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = ()
    ) -> str:
        """The text that it makes of these messages, as they are. Empty if it refuses them."""


class Tool(Struct, frozen=True):
    """A function that the reply may call."""

    name: str
    schema: Mapping[str, Any]
    """The JSON Schema of its arguments."""
    strict: bool = False
    """Whether its arguments must match the schema even if no call is forced."""


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


class ReplySpec(Struct, frozen=True, kw_only=True):
    """What one request asks of its reply."""

    prompt: str = ""
    """The rendered conversation. Its end tells whether the reasoning is open, closed or ahead."""
    begun: str = ""
    """With `continue_final_message`, the client's part of the reply."""
    tools: Sequence[Tool] = ()
    forced: bool = False
    """Whether the reply must be calls, whose arguments match their schemas."""
    parallel: bool = True
    """Whether it may hold more than one call."""
    content: str | None = None
    """A grammar in Lark for what is neither reasoning nor a call."""


class ReplyParser(Protocol):
    """Reads one choice. It runs on the event loop for every token, so keep it quick."""

    @property
    def reading(self) -> Literal["reasoning", "content", "call"]:
        """What the next text belongs to, unless it is a marker."""

    def push(self, text: str, last: bool = False) -> list[Part]:
        """The parts that are now certain. Joined, they are the same however the text is split."""


class ReplyFormat(Struct, frozen=True, kw_only=True):
    """How to generate and read one request's reply."""

    parser: Callable[[], ReplyParser]
    """It is called for each choice."""
    marker_token_ids: Set[int] = frozenset()
    """Special tokens that the parser must see, and that would otherwise be skipped."""
    grammar: str | None = None
    """In llguidance's Lark, for the whole reply. With None, only the spec's `content` applies."""


class ChatFormat(Protocol):
    """How a model writes reasoning and tool calls. `hookspecs.formats` makes one from data."""

    @property
    def native(self) -> bool:
        """Whether the model knows these calls. If not, the template is not given any tools."""

    @property
    def efforts(self) -> Sequence[str]:
        """The values of `reasoning_effort` that the model knows. If empty, all that render."""

    @property
    def example(self) -> str:
        """A call with placeholders, for the system message if the template lists no tools."""

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Earlier calls as the model would have written them, if the template cannot."""

    def reply(self, spec: ReplySpec) -> ReplyFormat:
        """For each request, on any thread. It may raise `RequestError`."""
