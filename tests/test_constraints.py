"""Constrained replies, from the real core and worker of a tiny model."""

import json
import re

import jsonschema
import pytest

from hookspecs import RequestError, StructuredOutputs
from host.api.tokenizer import Tokenizer
from host.engine.constraints import Grammars
from host.grammar import to_lark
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


@pytest.fixture(scope="module")
def tokenizer(tiny_checkpoint):
    return Tokenizer(tiny_checkpoint())


@pytest.fixture(scope="module")
def start(tokenizer):
    grammars = Grammars(tokenizer.vocabulary(259))
    return lambda **fields: grammars.start(to_lark(StructuredOutputs(**fields)))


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
    ],
    ids=range(6),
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


def test_an_open_integer_ends(tiny_checkpoint, tokenizer, start):
    [nine] = tokenizer.encode("9")
    schemas = (
        {"type": "integer"},
        {"type": "integer", "minimum": 0, "maximum": 99},
        {"const": {"type": "integer"}},
    )
    jobs = [(asking(0, logit_bias={nine: 100}, max_tokens=30), start(json=one)) for one in schemas]
    open_ended, bounded, constant = run(Engine(tiny_checkpoint()), jobs)
    assert open_ended == ([nine] * 18, "stop")
    assert bounded == ([nine] * 2, "stop")
    assert json.loads(tokenizer.decode(constant[0])) == {"type": "integer"}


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
