"""Compares the native families with transformers' `generate`, on workloads A and B.

Each model has random weights, about 100M parameters beside its tables and head, and roughly the
proportions of a released one. hookhost serves it in bfloat16 over HTTP. transformers runs in this
process, and takes all of B's prompts as one batch.
"""

import argparse
import asyncio
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from hookspecs.testing import Server
from hookspecs.testing.tiny import build_tiny
from host.common.machine import usable_cores
from host.common.model_source import find_model
from host.perf.bench.load import TOKEN_IDS
from host.perf.bench.report import Spread
from host.perf.bench.rounds import measure
from host.perf.bench.workloads import SHORT

TOKENIZER, VOCAB_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152
CLIENTS = {"A": 1, "B": 16}
TABLES = ("embed_tokens", "ngram_embedding", "lm_head")

# fmt: off
HYBRID: dict[str, Any] = {
    "layer_types": None, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
SPARSE_HYBRID = HYBRID | {
    "hidden_size": 512, "num_hidden_layers": 8, "linear_num_key_heads": 4,
    "linear_num_value_heads": 8, "num_experts": 56, "num_experts_per_tok": 4,
    "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128,
}
DENSE: dict[str, Any] = {
    "hidden_size": 768, "num_hidden_layers": 16, "intermediate_size": 2048,
    "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 128,
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {
        "hidden_size": 512, "num_hidden_layers": 10, "norm_topk_prob": True,
        "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128,
        "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192,
    },
    "qwen3_5": HYBRID | {
        "hidden_size": 640, "num_hidden_layers": 12, "intermediate_size": 2304,
        "linear_num_key_heads": 10, "linear_num_value_heads": 10,
    },
    "gemma4": {
        "hidden_size": 512, "num_hidden_layers": 15, "intermediate_size": 2048,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 3,
        "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512,
        "sliding_window": 128, "num_kv_shared_layers": 8, "hidden_size_per_layer_input": 96,
    },
    "qwen4_exp": HYBRID | {
        "hidden_size": 512, "num_hidden_layers": 8, "hc_lowrank": 80,
        "linear_num_key_heads": 4, "linear_num_value_heads": 8,
        "num_experts": 48, "num_experts_per_tok": 4,
        "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128,
        "indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 128,
        "ple_embed_dim": 512, "ngram_vocab_size_base": 100_000,
    },
    "qwen3_5_moe": SPARSE_HYBRID,
    "qwen3_next": SPARSE_HYBRID,
    "gemma3": {
        "hidden_size": 640, "num_hidden_layers": 18, "intermediate_size": 2048, "layer_types": None,
        "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 128,
    },
    "phi3": DENSE | {"partial_rotary_factor": 0.75},
    "glm4_moe": {
        "hidden_size": 512, "num_hidden_layers": 10, "intermediate_size": 1376,
        "num_attention_heads": 12, "num_key_value_heads": 1, "head_dim": 128,
        "n_routed_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 176,
    },
    "gpt_oss": {
        "hidden_size": 512, "num_hidden_layers": 8, "intermediate_size": 512, "layer_types": None,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 64, "sliding_window": 128,
        "num_local_experts": 16, "num_experts_per_tok": 2, "swiglu_limit": 7.0,
    },
    "qwen3": DENSE,  # Qwen3-VL's text model has the same layers.
    "ministral3": DENSE,
    "gemma4_unified_text": DENSE | {
        "layer_types": None, "global_head_dim": 256, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1, "sliding_window": 128,
    },
    "lfm2": {
        "hidden_size": 640, "num_hidden_layers": 14, "intermediate_size": 4224,
        "layer_types": (["conv", "conv", "full_attention"] * 5)[:14],
        "num_attention_heads": 10, "num_key_value_heads": 5, "head_dim": 64,
    },
}
# fmt: on


def build(family: str, folder: Path) -> Path:
    build_tiny(family, folder, vocab_size=VOCAB_SIZE, **MODELS[family])
    for file in find_model(TOKENIZER, weights=False).glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    return folder


def our_rate(server: Server, workload: str, turn: int) -> float:
    report, _ = asyncio.run(measure([server.url], [workload], 1, turn, None, None))
    return report.results[0].values[0].median


def their_rate(model: Any, workload: str, new_tokens: int = SHORT) -> float:
    prompts = torch.randint(TOKEN_IDS.start, TOKEN_IDS.stop, (CLIENTS[workload], SHORT))
    mask = torch.ones_like(prompts)
    began = time.perf_counter()
    with torch.inference_mode():
        tokens = model.generate(
            prompts, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False
        )
    return (tokens.numel() - prompts.numel()) / (time.perf_counter() - began)


def compare(family: str, folder: Path, args: argparse.Namespace) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=args.peer_dtype)
    model.generation_config.eos_token_id = None
    size = sum(w.numel() for n, w in model.named_parameters() if not any(t in n for t in TABLES))
    their_rate(model, "A", new_tokens=8)
    rates: dict[str, list[tuple[float, float]]] = {workload: [] for workload in args.workloads}
    with Server(folder, "--dtype", "bfloat16", "--ops", "native") as server:
        for turn in range(args.rounds):
            for workload, pairs in rates.items():
                if turn % 2:
                    theirs, ours = their_rate(model, workload), our_rate(server, workload, turn)
                else:
                    ours, theirs = our_rate(server, workload, turn), their_rate(model, workload)
                pairs.append((ours, theirs))
    for workload, pairs in rates.items():
        columns = [Spread.of(values).text("") for values in zip(*pairs, strict=True)]
        speedup = Spread.of([ours / theirs for ours, theirs in pairs]).text("x")
        cells = family, f"{size / 1e6:.0f}M", workload, *columns, speedup
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--workloads", choices=CLIENTS, nargs="+", default=list(CLIENTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    torch.set_num_threads(usable_cores())
    transformers.logging.disable_progress_bar()
    print("| Family | Size | Workload | hookhost, tokens/s | transformers | Speed-up |")
    print("|---" * 6 + "|")
    for family in args.family:
        with tempfile.TemporaryDirectory() as folder:
            compare(family, build(family, Path(folder)), args)


if __name__ == "__main__":
    main()
