"""What the soak's clients ask, and what they must be told."""

import json
import random
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import cycle, islice, product

import jsonschema

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"

# Every text that these allow is short, so that a reply under one of them always ends by itself.
SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 0, "maximum": 999},
        "ok": {"enum": [1, "é"]},
    },
    "required": ["n", "ok"],
    "additionalProperties": False,
}
REGEX = r"[a-f]{2,6}-[0-9]{3}"
CHOICES = ["yes", "yes, but", "no", "你好"]
SHAPES = ["free"] * 4 + ["schema", "regex", "choice", "call"]
LONG_EVERY = 200

HELLO = [{"role": "user", "content": "hello"}]
INVALID = [
    # The route, the body, and the status and `param` of the refusal.
    (COMPLETIONS, b'{"prompt": "a', 400, None),
    (COMPLETIONS, {"prompt": "a", "temperature": -1}, 400, "temperature"),
    (COMPLETIONS, {"prompt": "a", "model": "another"}, 404, "model"),
    (COMPLETIONS, {"prompt": "a" * 5000, "stream": True}, 400, "prompt"),
    (COMPLETIONS, {"prompt": ["this one is submitted", [9999]], "n": 2}, 400, "prompt"),
    (COMPLETIONS, {"prompt": "a", "guided_regex": "(", "stream": True}, 400, "guided_regex"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": HELLO, "max_tokens": 5000, "n": 3}, 400, "max_tokens"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
    (CHAT, {"messages": HELLO, "logit_bias": {"9999": 1}, "stream": True}, 400, "logit_bias"),
    (RESPONSES, {"input": "a", "previous_response_id": "none"}, 404, "previous_response_id"),
    (RESPONSES, {"input": "a", "n": 2}, 400, "n"),
]

VARYING = re.compile(rb'(?<=[-_])[0-9a-f]{32}|"(created|created_at|cached_tokens)":\d+')
CHOICE_INDEX = re.compile(rb'"choices":\[\{"index":(\d+)')


@dataclass
class Question:
    route: str
    body: dict
    shape: str = "free"
    follow_up: "Question | None" = None
    """It needs the id of the answer to this one."""
    answer: dict | None = None
    """The `essence` of its reply on an idle server."""


def make_pool(size, seed):
    rng = random.Random(seed)
    prefixes = [_words(rng, count) for count in (0, 0, 8, 15, 25, 40)]
    kinds = cycle(product(SHAPES, (COMPLETIONS, CHAT, RESPONSES), (False, True)))
    pool = [
        _question(rng, rng.choice(prefixes) + _words(rng, rng.randint(1, 10)), *kind)
        for kind in islice(kinds, size)
    ]
    return pool + [_long_question(rng) for _ in range(size // LONG_EVERY)]


def _words(rng, count):
    return "".join(
        rng.choices(["the ", "cache ", "is ", "small ", "naïve ", "世界 ", "7 "], k=count)
    )


def _question(rng, text, shape, route, stream):
    body = {"seed": rng.getrandbits(32), "stream": stream, "max_tokens": rng.randint(1, 40)}
    options = [{"temperature": 0}, {"top_k": 20}, {"top_p": 0.8}, {"repetition_penalty": 1.3}]
    if shape == "free":
        options += [{"stop": rng.sample("abcdefghijklmnop", 6)}] * 2
    if route == COMPLETIONS:
        body["prompt"] = text
        options += [{"n": 3}, {"logprobs": 3}, {"prompt": [text, text + "?"]}]
        options += [{"echo": True, "logprobs": 1}] if shape == "free" else []
    elif route == CHAT:
        body["messages"] = [{"role": "user", "content": text}]
        options += [{"n": 2}, {"logprobs": True, "top_logprobs": 2}]
    else:
        body["input"] = text
    for option in options:
        body |= option if rng.random() < 0.25 else {}
    if route != RESPONSES:
        body |= {"return_token_ids": True, "stream_options": {"include_usage": True}}
    if shape != "free":
        body |= _constraint(shape, route) | {"max_tokens": 100}
    question = Question(route, body, shape)
    if route == RESPONSES and shape == "free":
        question.follow_up = Question(route, body | {"input": _words(rng, 3)})
    return question


def _constraint(shape, route):
    function = {"name": "report", "parameters": SCHEMA}
    if shape == "regex":
        return {"structured_outputs": {"regex": REGEX}}
    if shape == "choice":
        return {"structured_outputs": {"choice": CHOICES}}
    if shape == "call" and route != COMPLETIONS:
        tool = {"function": function} if route == CHAT else function
        return {"tools": [{"type": "function", **tool}], "tool_choice": "required"}
    if route == RESPONSES:
        return {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}


def _long_question(rng):
    """Its stream can fill every buffer on the way to a slow reader."""
    body = {"messages": HELLO, "seed": rng.getrandbits(32), "stream": True, "ignore_eos": True}
    return Question(CHAT, body | {"max_tokens": 600, "logprobs": True, "top_logprobs": 20}, "long")


def essence(pieces):
    """A reply's body or events, less what may vary: ids, times, hits, and the choices' turns."""
    by_choice = defaultdict(list)
    for piece in pieces:
        index = CHOICE_INDEX.search(piece)
        by_choice[index and index[1]].append(VARYING.sub(b"", piece))
    return dict(by_choice)


def keeps_its_constraint(question, pieces):
    if question.shape in ("free", "long"):
        return True
    texts = _texts(pieces, calls="tools" in question.body)
    return bool(texts) and all(_is_allowed(question.shape, text) for text in texts)


def _is_allowed(shape, text):
    if shape == "regex":
        return re.fullmatch(REGEX, text)
    if shape == "choice":
        return text in CHOICES
    try:
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))
    except ValueError:
        return False


def _texts(pieces, calls):
    """Each choice's content, or else the arguments of its call."""
    objects = [json.loads(piece[piece.index(b"{") :]) for piece in pieces if b"{" in piece]
    if output := objects[-1].get("response", objects[-1]).get("output"):
        return [item["arguments"] if calls else item["content"][0]["text"] for item in output]
    texts = defaultdict(str)
    for choice in (choice for one in objects for choice in one["choices"]):
        message = choice.get("message") or choice.get("delta") or {"content": choice["text"]}
        arguments = "".join(call["function"]["arguments"] for call in message.get("tool_calls", ()))
        texts[choice["index"]] += arguments if calls else message["content"]
    return list(texts.values())
