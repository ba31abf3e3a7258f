"""The accuracy and the speed of each flag that trades one for the other, in the engine's process.

Accuracy is the mean KL divergence from transformers in float32, on prose and code. Speed is the
ratio to the default, in alternating rounds.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hookspecs.testing import make_request
from host.common.model_source import find_model
from host.plugins.settings import build_settings
from in_process import InProcess

MODES = {
    "default": {},
    "--precision fast": {"precision": "fast"},
    "--kv-cache-dtype int8": {"kv_cache_dtype": "int8"},
    "--quantization int8": {"quantization": "int8"},
}
TOKENS, LIKELIEST, STEPS = 128, 2000, 16


def run(engine, prompt, **fields):
    """Each output, with the time at which it came."""
    engine.core.add(0, make_request(prompt, **fields))
    while engine.core.num_active:
        engine.core.step()
        for output in engine.core.take_outputs().values():
            yield output, time.perf_counter()


def logprobs(engine, prompt):
    """After each token but the last, of the tokens that it lists."""
    [(output, _)] = run(engine, prompt, max_tokens=1, prompt_logprobs=LIKELIEST)
    tops = torch.tensor([one.top for one in output.prompt_logprobs], dtype=torch.float64)
    return tops[..., 0].long(), tops[..., 1]


def divergence(expected, ids, found):
    """The tokens that `ids` leaves out count as one."""
    ours, theirs = (one.double().exp() for one in (found, expected.gather(1, ids)))
    ours, theirs = (
        torch.cat([one, (1 - one.sum(1, keepdim=True)).clamp(min=0)], 1) + 1e-9
        for one in (ours, theirs)
    )
    # This form's terms are never negative, so rounding in the sums of the odds does not show.
    return float((theirs * (theirs / ours).log() - theirs + ours).sum(1).mean())


def seconds(engine, depth):
    """Of a prompt, and of a decode step after it."""
    prompt, began = random.choices(range(1000, 20_000), k=depth), time.perf_counter()
    times = [at for _, at in run(engine, prompt, max_tokens=STEPS + 1, ignore_eos=True)]
    return times[0] - began, (times[-1] - times[0]) / STEPS


def spread(ratios):
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--depth", type=int, default=2048, help="The timed prompt's tokens.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    folder = find_model(args.model)
    texts = [topics["objects"], Path(json.decoder.__file__).read_text()]
    prompts = [ids[:TOKENS] for ids in AutoTokenizer.from_pretrained(folder)(texts).input_ids]

    def transformers_in(dtype):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return model(torch.tensor(prompts)).logits[:, :-1].double().log_softmax(-1)

    expected, rounded = map(transformers_in, [torch.float32, torch.bfloat16])
    tops = rounded.flatten(0, 1).topk(LIKELIEST)
    error = divergence(expected.flatten(0, 1), tops.indices, tops.values)
    print(f"{'transformers in bfloat16':26} KL {error:.1e}", flush=True)

    sizes = {"kv_cache_tokens": args.depth + 2 * TOKENS, "enable_prefix_caching": False}
    engines = {n: InProcess(build_settings(sizes | one, []), folder) for n, one in MODES.items()}
    errors = {
        name: statistics.mean(
            divergence(rows, *logprobs(engine, prompt))
            for rows, prompt in zip(expected, prompts, strict=True)
        )
        for name, engine in engines.items()
    }
    rounds = [
        {name: seconds(engine, args.depth) for name, engine in engines.items()}
        for _ in range(args.rounds)
    ]
    for name in MODES:
        prefill, decode = ([one["default"][at] / one[name][at] for one in rounds] for at in (0, 1))
        print(
            f"{name:26} KL {errors[name]:.1e}, prefill {spread(prefill)}, decode {spread(decode)}"
        )


if __name__ == "__main__":
    main()
