"""Whole engines against the reference on the CPU, with the same dummy weights."""

import json
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from gpu_check.engine import Engine
from hookspecs.model_files import read_json
from hookspecs.testing import tiny
from host.ops.device import CPU

COMMON = {"vocab_size": 259, "eos_token_id": 2, "vocab_size_per_layer_input": 259}
FALLBACK = {"model_type": "granite", "pad_token_id": 0}
LIMITS = {"threads": 1, "kv_cache_tokens": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 32}
WORST_IN_FLOAT32 = 0.002
MEAN_IN_BFLOAT16 = 0.05
"""Rounding may change the experts or positions that a token picks, so the worst says little."""
SAMPLING = [
    {"temperature": 0, "min_tokens": 1000, "stop_token_ids": [2]},
    {"seed": 1, "top_k": 20, "top_p": 0.9, "logit_bias": {5: 1.0}},
    {"seed": 2},
]


def config_of(family, **changes):
    own = FALLBACK if family == "fallback" else {"model_type": family, **tiny.FAMILIES[family]}
    return tiny.SHAPE | COMMON | own | changes


def in_fp8(family, folder, **changes):
    """A checkpoint whose projections are quantized, with a scale for each row."""
    file = tiny.build_tiny(family, folder, **changes) / "model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = tensors[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True) / 448
        tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)
    save_file(tensors, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)
    config = read_json(folder / "config.json") | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def generate(engine, lengths, new_tokens, **more):
    """The prompts are chunked, and the batch shrinks, so there are padded steps of two sizes."""
    prompts = [engine.prompt(length) for length in lengths]
    tickets = [
        engine.add(prompt, max_tokens=new_tokens - index, **SAMPLING[index], **more)
        for index, prompt in enumerate(prompts)
    ]
    outputs = engine.finish(tickets)
    engine.core.cache.forget_prefixes()
    return [
        (prompt + [one.token_ids[0] for one in own], own)
        for prompt, own in zip(prompts, outputs, strict=True)
    ]


def errors(reference, generated):
    """Of each logprob, of the prompts' tokens and the new ones."""
    tickets = [reference.add(tokens, max_tokens=0, prompt_logprobs=0) for tokens, _ in generated]
    found = []
    for (_, outputs), [true] in zip(generated, reference.finish(tickets), strict=True):
        odds = [*outputs[0].prompt_logprobs, *(output.logprobs[0] for output in outputs)]
        found += [
            abs(a.logprob - b.logprob) for a, b in zip(odds, true.prompt_logprobs, strict=True)
        ]
    return found


def check(
    device, family, dtype, lengths=None, new_tokens=None, limits=LIMITS, fp8=False, **changes
):
    lengths = lengths or ((30, 5, 3) if device == CPU else (150, 5, 60))
    new_tokens = new_tokens or (4 if device == CPU else 40)
    with TemporaryDirectory() as folder:
        config = in_fp8(family, Path(folder), **changes) if fp8 else config_of(family, **changes)
        engine = Engine(config, device=device.type, ops="triton", dtype=dtype, **limits)
        reference = Engine(config, device="cpu", ops="reference", dtype=dtype, **LIMITS)
    assert fp8 == any(place.packed_bytes for place in engine.worker._weights.places.values())
    generated = generate(engine, lengths, new_tokens, logprobs=0, prompt_logprobs=0)
    found = errors(reference, generated)
    summary = f"logprob error {mean(found):.1e} on average, {max(found):.1e} at worst"
    assert mean(found) < MEAN_IN_BFLOAT16, summary
    assert dtype != "float32" or max(found) < WORST_IN_FLOAT32, summary
    if device != CPU:
        assert engine.worker.runner._captured._decodes, "its decodes are not captured"
    return summary


def invariance(device, family, dtype, **changes):
    """One request alone, in a batch, in chunks and from the prefix cache."""
    length, new_tokens = (37, 2) if device == CPU else (700, 32)
    config, seqs = config_of(family, **changes), 3 if device == CPU else 24
    options = {"device": device.type, "ops": "triton", "dtype": dtype, "batch_invariant": True}
    options |= {"threads": 1, "kv_cache_tokens": 8 * length + 256, "max_num_seqs": seqs}
    engine = Engine(config, max_num_batched_tokens=2 * length, **options)
    asked = {"max_tokens": new_tokens, "seed": 1, "top_p": 0.9, "logprobs": 5}

    def run(others=0, budget=2 * length, forget=True):
        if forget:
            engine.core.cache.forget_prefixes()
        engine.core.scheduler.token_budget = budget
        tickets = [engine.add(engine.prompt(1 + 3 * n), **asked) for n in range(others)]
        *_, outputs = engine.finish([*tickets, engine.add(engine.prompt(length), **asked)])
        assert forget or outputs[0].cached_tokens
        return [(one.token_ids, one.logprobs) for one in outputs]

    alone = run()
    assert run(forget=False) == alone, "a cache hit changes it"
    assert run(others=seqs - 1) == alone, "a batch changes it"
    assert run(budget=length // 2 - 1) == alone, "chunks change it"
    return f"{new_tokens} tokens and their logprobs are equal alone, cached, batched and chunked"


CHECKS = {
    f"{family} in {dtype}": partial(check, family=family, dtype=dtype)
    for family in [*tiny.FAMILIES, "fallback"]
    for dtype in ("float32", "bfloat16")
} | {"qwen3_moe in FP8": partial(check, family="qwen3_moe", dtype="bfloat16", fp8=True)}
# Wide enough for several tiles of every matmul, and with the released models' heads.
WIDE = {
    "hidden_size": 1024,
    "intermediate_size": 2304,
    "head_dim": 128,
    "moe_intermediate_size": 192,
}
WIDE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "indexer_head_dim": 128}
INVARIANT = "llama", "qwen3_moe", "qwen3_5", "gemma4", "qwen4_exp", "glm4_moe", "gpt_oss", "lfm2"
GPU_CHECKS = {
    f"{family}, batch-invariant": partial(invariance, family=family, dtype="bfloat16", **WIDE)
    for family in INVARIANT
}
