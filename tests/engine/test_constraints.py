"""Constrained replies, from the real core and worker of a tiny model."""

import json
import re
from copy import copy
from functools import cache

import jsonschema
import pytest

from hookspecs import RequestError, StructuredOutputs
from host.engine.structured.constraints import Grammars
from host.engine.structured.grammar import to_lark
from host.frontend.tokenizer import Tokenizer
from support import Engine, random_prompt, request

EOS = 2
ORDER = {
    "type": "object",
    "properties": {
        "id": {"type": "integer", "minimum": 1},
        "note": {"type": "string", "maxLength": 5},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 3},
    },
    "required": ["id", "note", "lines"],
    "additionalProperties": False,
    "$defs": {"line": {"anyOf": [{"enum": ["é", None]}, {"type": "string", "format": "date"}]}},
}
IDLE = {
    # These keywords, which generators of schemas write, ask for nothing.
    "type": "array",
    "uniqueItems": False,
    "maxItems": 2,
    "items": {
        "anyOf": [
            {"not": {}},
            {"type": "string", "format": "password", "maxLength": 2},
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
        ]
    },
}


@pytest.fixture(scope="module")
def tokenizer(tiny_checkpoint):
    return Tokenizer(tiny_checkpoint())


@pytest.fixture(scope="module")
def start(tokenizer):
    compiled = cache(Grammars(tokenizer.vocabulary()).start)
    return lambda **fields: copy(compiled(to_lark(StructuredOutputs(**fields))))


def run(engine, jobs, between_steps=lambda step: None):
    """Each (request, constraint)'s tokens, and its finish reason or its error."""
    tokens, ends, step = [[] for _ in jobs], [None] * len(jobs), 0
    for ticket, job in enumerate(jobs):
        engine.core.add(ticket, *job)
    while engine.core.num_active:
        engine.core.step()
        for ticket, output in engine.core.take_outputs().items():
            tokens[ticket] += getattr(output, "token_ids", [])
            ends[ticket] = getattr(output, "finish_reason", output)
        between_steps(step := step + 1)
    return list(zip(tokens, ends, strict=True))


def asking(seed, **sampling):
    sampling = {"max_tokens": 150, "temperature": 1.5, "stop_token_ids": [EOS]} | sampling
    return request(random_prompt(40, seed), seed=seed, **sampling)


@pytest.mark.parametrize(
    ("constraint", "check"),
    [
        ({"json": ORDER}, lambda text: jsonschema.validate(json.loads(text), ORDER) is None),
        ({"json": '{"type": "boolean"}'}, {"true", "false"}.__contains__),
        ({"regex": r"^\d{2,4}/\w?$"}, re.compile(r"\d{2,4}/\w?", re.ASCII).fullmatch),
        ({"choice": ["a", "ab", '"\n', "🦄"]}, {"a", "ab", '"\n', "🦄"}.__contains__),
        ({"grammar": 'root ::= "(" [a-c] ")"'}, re.compile(r"\([a-c]\)").fullmatch),
        ({"grammar": 'start: "x" | "y" start'}, re.compile("y*x").fullmatch),
        ({"regex": r"<\|im_start\|>[ab]"}, {"<|im_start|>a", "<|im_start|>b"}.__contains__),
        ({"choice": ["<|im_end|>!", "\x7f"]}, {"<|im_end|>!", "\x7f"}.__contains__),
        ({"json": IDLE}, lambda text: jsonschema.validate(json.loads(text), IDLE) is None),
    ],
    ids=range(9),
)
def test_a_random_model_s_replies_fit(tiny_checkpoint, tokenizer, start, constraint, check):
    replies = run(Engine(tiny_checkpoint()), [(asking(s), start(**constraint)) for s in range(16)])
    texts = [tokenizer.decode(tokens).removesuffix("<|im_end|>") for tokens, _ in replies]
    assert {end for _, end in replies} == {"stop"}
    assert all(map(check, texts))
    assert len(set(texts)) > 1


def test_crowding_and_parking_change_nothing(tiny_checkpoint, start):
    def jobs():
        return [(asking(s), start(json=ORDER) if s % 3 else None) for s in range(9)]

    def meddle(step):
        crowded.core.park(step % 9)
        crowded.core.unpark((step - 4) % 9)

    alone, crowded = Engine(tiny_checkpoint()), Engine(tiny_checkpoint(), kv_cache_tokens=256)
    assert run(crowded, jobs(), meddle) == [run(alone, [job])[0] for job in jobs()]
    assert crowded.core.cache.usage == 0


def test_stop_tokens_wait_until_the_text_is_complete(tiny_checkpoint, tokenizer, start):
    [a, b] = tokenizer.encode("ab")
    eager = {"logit_bias": {EOS: 100, a: 50}}
    jobs = [
        (asking(0, **eager), start(regex="a{3,9}")),
        (asking(0, **eager, stop_token_ids=[]), start(regex="a{3,9}")),
        (asking(0, **eager, stop_token_ids=[a]), start(regex="[ab]{2}b?")),
        (asking(0, stop_token_ids=[a]), start(regex="ba")),
    ]
    ended, ignoring, barred, (_, stuck) = run(Engine(tiny_checkpoint()), jobs)
    assert (ended, ignoring, barred) == (
        ([a] * 3 + [EOS], "stop"),
        ([a] * 9, "stop"),
        ([b, b, a], "stop"),
    )
    assert "needs a token that is a stop token" in str(stuck)


@pytest.mark.parametrize(
    ("schema", "eager", "text"),
    [
        ({"type": "integer"}, "9", "9" * 18),
        ({"type": ["integer", "null"], "format": "int64"}, "9", "9" * 18),
        ({"type": "integer", "maximum": 5}, "-9", "-" + "9" * 18),
        ({"type": "integer", "minimum": 0, "maximum": 99}, "9", "99"),
        ({"const": {"type": "integer"}}, '"', '{"type":"integer"}'),
        ({"type": "string", "format": "time"}, "Z625", '"22:26:26Z"'),
    ],
)
def test_values_stay_within_what_clients_can_hold(
    tiny_checkpoint, tokenizer, start, schema, eager, text
):
    bias = dict(zip(tokenizer.encode(eager), [100, 75, 50, 25], strict=False))
    [(tokens, end)] = run(
        Engine(tiny_checkpoint()), [(asking(0, logit_bias=bias), start(json=schema))]
    )
    assert (tokenizer.decode(tokens), end) == (text, "stop")


CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(20_000)} | {"20000": {}}


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 5, "maximum": 2}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "no text satisfies it"),
        ({"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too deep"),
        ({"json": {"description": "x" * 2**20}}, "the limit is 1048576"),
        ({"json": "{"}, "truncated"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"grammar": "root"}, "::="),
    ],
    ids=range(9),
)
def test_what_cannot_be_enforced_is_refused(start, constraint, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        start(**constraint)
    assert len(str(refusal.value)) < 500
