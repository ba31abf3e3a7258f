"""A chat's messages and tools, and the prompt that they make."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from hookspecs import Media, ReplySpec, RequestError, StructuredOutputs, Tool
from host.engine.structured.grammar import to_lark
from host.frontend.frontend import Frontend
from host.frontend.images import ImagePart, Images, keep_last, spell_typed
from host.frontend.markup import Markup
from host.frontend.template import ChatRenderer
from host.frontend.tools import Mode, NamedTool, Tools, callable_functions
from host.frontend.traits import Turn

MAX_MESSAGES = 2**15

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(Struct, frozen=True, tag="text"):
    text: str


class FunctionCall(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(Struct, frozen=True):
    function: FunctionCall
    id: str = ""
    type: Literal["function"] = "function"


def _as_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Templates expect one, even of a call that was cut short."""
    if isinstance(arguments, dict):
        return arguments
    try:
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {"unparsed": arguments}


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")

    def text(self, image: Callable[[ImagePart, int], str] = lambda *_: "") -> str:
        """`image` gives the text for the image at an index."""
        if isinstance(parts := self.content or "", str):
            return parts
        texts = []
        for at, part in enumerate(parts):
            if isinstance(part, ImagePart):
                texts.append(image(part, at))
            else:
                texts.append("\n" * (at > 0 and isinstance(parts[at - 1], TextPart)) + part.text)
        return "".join(texts)

    def for_template(self, images: Images, number: int) -> Turn:
        turn: Turn = msgspec.to_builtins(self)
        turn["content"] = self.text(
            lambda part, at: images.add(part, f"messages[{number}].content[{at}]")
        )
        turn["role"] = "system" if self.role == "developer" else self.role
        if reasoning := self.reasoning or self.reasoning_content:
            turn["reasoning"] = reasoning
        if not self.tool_calls:
            turn.pop("tool_calls", None)
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = _as_object(call["function"]["arguments"])
        return turn


class Prompt(NamedTuple):
    token_ids: list[int]
    markup: Markup
    constraint: StructuredOutputs | None
    media: Sequence[Media]


class Chat(Struct, frozen=True, kw_only=True):
    """The fields that make a chat's prompt."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Tools = []
    tool_choice: Mode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def render(self, renderer: ChatRenderer, images: Images | None = None) -> str:
        images = Images(None) if images is None else images
        variables = renderer.effort_variables(self.reasoning_effort)
        for name, value in self.chat_template_kwargs.items():
            if variables.setdefault(name, value) != value:
                problem = f"chat_template_kwargs sets {name} against the reasoning effort"
                raise RequestError(problem, "chat_template_kwargs")
        listed = [tool.for_template() for tool in self.tools if tool.function.listed]
        return renderer.render(
            [message.for_template(images, number) for number, message in enumerate(self.messages)],
            [] if self.tool_choice == "none" else listed,
            variables,
            self.add_generation_prompt,
            self.continue_final_message,
            images.as_parts if images else None,
        )

    def tokenize(self, frontend: Frontend) -> list[int]:
        text = self.render(frontend.renderer, images := Images(frontend.media_reader))
        if images:
            return self._with_images(frontend, images, text)[1]
        return frontend.prompts.tokenize(text, self.add_special_tokens, "messages")

    def _with_images(
        self, frontend: Frontend, images: Images, rendered: str, must_fit: bool = False
    ) -> tuple[str, list[int], list[Media]]:
        pieces, media = [], list[Media]()
        for piece in images.expand(rendered):
            pieces.append(piece)
            media += piece[1].items if piece[1] else ()
            least = sum(item.length for item in media)
            if must_fit and least > frontend.validator.max_model_len:
                raise frontend.validator.too_long(least, exact=False)  # Before the rest are read.
        text = "".join(before + (image.text if image else "") for before, image in pieces)
        tokens = frontend.prompts.tokenize(text, self.add_special_tokens, "messages")
        return text, spell_typed(tokens, pieces, frontend.tokenizer), media

    def prompt(
        self, frontend: Frontend, content: StructuredOutputs | None, keep: int | None = None
    ) -> Prompt:
        """`content` constrains what is neither reasoning nor a call. `keep` truncates it."""
        functions = callable_functions(self.tools, self.tool_choice)
        images, format = Images(frontend.media_reader), frontend.renderer.format
        text, media = self.render(frontend.renderer, images), list[Media]()
        if images:
            text, tokens, media = self._with_images(frontend, images, text, must_fit=not keep)
            tokens, media = keep_last(tokens, media, keep) if keep else (tokens, media)
        else:
            [tokens] = frontend.prompts.encode([text], self.add_special_tokens, keep)
        begun = self.messages[-1].text() if self.continue_final_message else ""
        forced = self.tool_choice not in ("auto", "none")
        parallel = self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)
        spec = ReplySpec(
            prompt=text,
            begun=begun,
            tools=[Tool(one.name, one.schema, one.is_strict) for one in functions],
            forced=forced,
            # A model that has not learnt to call would go on calling for ever.
            parallel=parallel and (format.native or not forced),
            content=to_lark(content) if content else None,
        )
        reply = format.reply(spec)
        # A constraint counts a leading space as part of the text.
        new = self.add_generation_prompt and not (self.continue_final_message or content)
        constraint = StructuredOutputs(grammar=reply.grammar) if reply.grammar else content
        return Prompt(tokens, Markup(reply.parser, reply.marker_token_ids, new), constraint, media)
