"""Same request, same bits: tokens and logprobs are compared with ==."""

from functools import partial
from unittest import mock

import pytest

from host.common.model_source import find_model
from host.ops import native
from support import REAL_MODEL, Engine, random_prompt, request

SAMPLING = [
    {"temperature": 0},
    {"temperature": 1.3, "top_p": 0.9, "top_k": 50, "min_p": 0.001},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {5: 2.0}},
    {"prompt_logprobs": 2},
]


def bits(outputs):
    return [(output.token_ids, output.logprobs, output.prompt_logprobs) for output in outputs]


RECURRENT = ["qwen3_5", "qwen4_exp", "lfm2", "qwen3_5_moe", "qwen3_next"]
NEWER = ["qwen3_moe", "gemma4", "gpt_oss", "glm4_moe", "gemma3", "phi3", "ministral3", *RECURRENT]
QUICK = {"llama", "gemma4", "qwen3_5", "qwen3_moe", "llama int8", "qwen3 narrow"}
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64}
CHANGES = {
    # With a narrow window, the requests would all fit the smallest pool, and none be preempted.
    "mistral": {"sliding_window": 130},
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
}
MODES = {"": {}, "int8": {"quantization": "int8"}}
MODES["narrow"] = {"precision": "fast", "kv_cache_dtype": "int8"}
MODES["fast"] = {"precision": "fast", "quantization": "int8"}
ROUNDED = ["llama int8", "qwen4_exp int8", "qwen3 narrow", "qwen4_exp narrow", "qwen2 fast"]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(one, marks=[pytest.mark.slow] * (one not in QUICK))
        for one in ["llama", "mistral", "qwen2", "qwen3", *NEWER, "real", *ROUNDED]
    ],
)
def case(request, tiny_checkpoint):
    """A way to run the requests under any settings, and check them against runs alone."""
    with mock.patch.object(native, "INT16_VARIANTS", native.variants()):
        yield make_case(request.param, tiny_checkpoint)


def make_case(name, tiny_checkpoint):
    family, _, mode = name.partition(" ")
    real = family == "real"
    folder = find_model(REAL_MODEL) if real else tiny_checkpoint(family, **CHANGES.get(family, {}))
    dtype = {"qwen2": "float16", "qwen3": "bfloat16", "qwen4_exp": "bfloat16"}.get(family, "auto")
    shared = random_prompt(40)
    lengths, new_tokens = ([20, 21, 95, 0], 12) if real else ([0, 20, 250, 110, 1, 23], 60)
    if family in NEWER:
        lengths, new_tokens = [0, 20, 130, 23, 22, 21], 20
    requests = [
        request(
            shared + random_prompt(n, i),
            max_tokens=new_tokens,
            seed=i,
            logprobs=3,
            **SAMPLING[i % 4],
        )
        for i, n in enumerate(lengths)
    ]
    start = partial(Engine, folder, dtype=dtype, **MODES[mode])
    solo = start(enable_prefix_caching=False)
    alone = [bits(solo.run(one)[0]) for one in requests]

    def check(runs=1, **options):
        engine = start(**options)
        for _ in range(runs):
            outputs = engine.run(*requests)
            assert [bits(output) for output in outputs] == alone
        return engine, outputs

    check.recurrent = family in RECURRENT
    check.smallest_pool = 40 + max(lengths) + new_tokens
    return check


def test_batched(case):
    case(enable_prefix_caching=False)


@pytest.mark.parametrize("budget", [7, 33])
def test_chunked(case, budget):
    case(max_num_batched_tokens=budget, max_num_seqs=4)


def test_cached(case):
    _, outputs = case(runs=2)
    assert outputs[0][0].cached_tokens == (40 if case.recurrent else 32)
    assert outputs[2][0].cached_tokens >= 128


@pytest.mark.parametrize("caching", [True, False])
def test_preempted(case, caching):
    engine, _ = case(kv_cache_tokens=case.smallest_pool, enable_prefix_caching=caching)
    assert engine.metrics.value("num_preemptions_total") > 0


@pytest.mark.parametrize("threads", [1, 3, pytest.param(8, marks=pytest.mark.slow)])
def test_on_any_number_of_threads(case, threads):
    case(threads=threads)
