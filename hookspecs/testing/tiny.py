"""Tiny checkpoints with seeded random weights. Building one needs no network."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,  # Tied random weights tend to echo the last token.
}
EXPERTS: dict[str, Any] = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET: dict[str, Any] = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
GEMMA4: dict[str, Any] = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "sliding_window": 16,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 30.0,
}
QWEN4_EXP: dict[str, Any] = {
    "shared_expert_intermediate_size": 32,
    "hc_count": 4,
    "hc_lowrank": 16,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [2],
    "ple_embed_dim": 256,
    "ngram_vocab_size_base": 1000,
    "split_ngram_parts": 4,
    # With few heads, many scores are exactly zero, and transformers breaks ties arbitrarily.
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
SHARED_EXPERT: dict[str, Any] = EXPERTS | {"shared_expert_intermediate_size": 48}
ALTERNATING: dict[str, Any] = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
}
GLM4_MOE: dict[str, Any] = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
# Windows and sparse budgets are 16 tokens, so that short prompts cross them.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 16},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_5": DELTA_NET,
    "gemma4": GEMMA4,
    "qwen4_exp": EXPERTS | DELTA_NET | QWEN4_EXP,
    "qwen3_5_moe": DELTA_NET | SHARED_EXPERT,
    "qwen3_next": DELTA_NET | SHARED_EXPERT | {"rope_parameters": None},
    "gemma3": ALTERNATING | {"query_pre_attn_scalar": 24},
    "phi3": {},
    "glm4_moe": GLM4_MOE,
    "gpt_oss": ALTERNATING
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv", "conv"], "block_multiple_of": 16},
}
MULTIMODAL = {"qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "qwen4_exp"}


def _byte_tokenizer() -> Any:
    """Three special tokens, then one token for each byte."""
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIAL_TOKENS[-1], chat_template=CHAT_TEMPLATE
    )


@torch.no_grad()
def _randomise(model: torch.nn.Module, family: str) -> None:
    """The stock weights leave biases at zero and all norms alike, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(0.01, 0.2).log_()  # Recurrent state fades slowly: old tokens matter.
        elif weight.ndim == 1:
            weight.add_(0.1 * torch.randn_like(weight))
            if family == "gemma4" and name.endswith("q_norm.weight"):
                weight.mul_(weight.numel() ** -0.5)  # Gemma 4 does not scale attention's scores.
        elif "embed_tokens" in name or "ngram_embedding" in name:
            table = model.get_submodule(name.removesuffix(".weight"))
            weight.normal_(std=1 / float(getattr(table, "embed_scale", 1)))
        else:
            gain = 3.0 if name == "lm_head.weight" else 1.0  # Widen the gaps between logits.
            weight.normal_(std=gain * weight.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.8, 1.2)
        elif name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)


def build_tiny(family: str, folder: Path, seed: int = 0, **config: Any) -> Path:
    """Write a float32 model and its tokenizer. Keywords replace fields of its config.

    `family` is one of `FAMILIES`, or another `model_type` that transformers knows.
    """
    tokenizer = _byte_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    fields = copy.deepcopy(SHAPE | FAMILIES.get(family, {}) | tokens | config)
    if family == "gemma4":
        fields.setdefault("vocab_size_per_layer_input", fields["vocab_size"])
    model_type = f"{family}_text" if family in MULTIMODAL else family
    settings = transformers.AutoConfig.for_model(model_type, **fields)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
        _randomise(model, family)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
