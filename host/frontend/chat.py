"""Turns a chat's fields into a request, for the chat route and for plugins."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hookspecs import GenerateRequest, RequestError
from hookspecs.generate import NumLogprobs
from host.frontend.bodies import GenerationBody, new_id
from host.frontend.conversation import Chat, TextPart
from host.frontend.fields import Fields
from host.frontend.frontend import Frontend
from host.frontend.markup import Markup


class Prediction(Struct, frozen=True):
    type: Literal["content"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    """It comes with the fields of `Chat`."""

    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    prediction: Prediction | None = None


def prepare_chat(
    frontend: Frontend, id_prefix: str, fields: Fields, clamp: bool = False
) -> tuple[ChatBody, GenerateRequest, Markup]:
    chat, body = fields.take(Chat), fields.take(ChatBody, frontend.defaults.sampling)
    extensions = fields.rest()
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    with body.naming_fields("messages"):
        prompt = chat.prompt(frontend, body.constraint(), body.kept_tokens(frontend))
    request = body.to_request(
        frontend,
        new_id(id_prefix),
        prompt.token_ids,
        extensions,
        logprobs=body.top_logprobs if body.logprobs else None,
        structured_outputs=prompt.constraint,
    )
    request = replace(request, media=prompt.media)
    if clamp and len(prompt.token_ids) + (body.limit or 0) > frontend.validator.max_model_len:
        request = replace(request, sampling=replace(request.sampling, max_tokens=None))
    if body.prediction:
        predicted = frontend.prompts.encode_prediction(body.prediction.text)
        request = replace(request, prediction_token_ids=predicted)
    return body, request, prompt.markup
