"""Times the computing and applying of constraint masks within workload B, directly.

Usage: python benchmarks/mask_cost.py [--quantization int8] [--model ID]
"""

import argparse
import random
import time
from copy import copy

from hookhost_chat_formats.formats import HERMES
from hookspecs import GenerateRequest, ReplySpec, SamplingParams, StructuredOutputs, Tool
from hookspecs.formats import Format
from host.common.model_source import find_model
from host.engine.structured.constraints import Grammars
from host.engine.structured.grammar import to_lark
from host.frontend.template import Template
from host.frontend.tokenizer import Tokenizer
from host.frontend.tools import Function
from host.plugins.settings import build_settings
from host.worker import sampler
from in_process import InProcess
from step_cost import Stopwatch

CLIENTS, TOKENS = 16, 128


def records(name: dict[str, object]) -> dict[str, object]:
    """So many that no reply ends early."""
    fields = {"name": name, "age": {"type": "integer"}, "role": {"enum": ["admin", "guest"]}}
    one = {"properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": {"type": "object", **one}, "minItems": TOKENS}


def constraints(tokenizer: Tokenizer) -> dict[str, StructuredOutputs]:
    rows = {"properties": {"rows": records({"type": "string"})}, "required": ["rows"]}
    schema = Function("tool", parameters=rows).schema
    tools = [Tool(f"tool_{number}", schema, strict=True) for number in range(20)]

    def calls(forced: bool) -> StructuredOutputs:
        spec = ReplySpec(tools=tools, forced=forced, parallel=False)
        return StructuredOutputs(grammar=Format(Template(tokenizer), HERMES).reply(spec).grammar)

    return {
        "JSON records": StructuredOutputs(json=records({"type": "string"})),
        "the same, with maxLength 20": StructuredOutputs(
            json=records({"type": "string", "maxLength": 20})
        ),
        "any JSON objects": StructuredOutputs(
            json={"items": {"type": "object"}, "type": "array", "minItems": TOKENS}
        ),
        "a regex of words": StructuredOutputs(regex=r"([A-Z][a-z]+( [a-z]+){2,8}\. )+"),
        "a forced call, 20 tools": calls(forced=True),
        "text before a strict call": calls(forced=False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    settings = build_settings(vars(parser.parse_args()), [])
    folder = find_model(settings.config.model)
    engine, tokenizer, rng = InProcess(settings, folder), Tokenizer(folder), random.Random(0)
    core, grammars = engine.core, Grammars(tokenizer.vocabulary(), engine.worker.vocab_size)
    constrain = sampler.constrain

    for name, constraint in constraints(tokenizer).items():
        began, lark = time.perf_counter(), to_lark(constraint)
        start = grammars.start(lark)
        cursors = [copy(start) for _ in range(CLIENTS)]
        compiling = time.perf_counter() - began
        sampler.constrain = applying = Stopwatch(constrain)
        for ticket, cursor in enumerate(cursors):
            cursor.take = Stopwatch(cursor.take)
            sampling = SamplingParams(max_tokens=TOKENS, seed=ticket, structured_outputs=constraint)
            prompt = rng.choices(range(1000, 20_000), k=TOKENS)
            core.add(
                ticket,
                GenerateRequest(request_id=str(ticket), prompt_token_ids=prompt, sampling=sampling),
                cursor,
            )
        began, tokens = time.perf_counter(), 0
        while core.num_active:
            core.step()
            tokens += sum(len(output.token_ids) for output in core.take_outputs().values())
        seconds = time.perf_counter() - began
        computing = sum(cursor.take.seconds for cursor in cursors)
        print(
            f"{name}: {tokens} tokens in {seconds:.1f} s; computing {computing / seconds:.1%}, "
            f"applying {applying.seconds / seconds:.1%}; compiled in {compiling:.2f} s"
        )


if __name__ == "__main__":
    main()
