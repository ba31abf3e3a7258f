"""Tiny checkpoints with seeded random weights. Building one needs no network."""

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
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 16},  # So that short prompts cross it.
    "qwen2": {},
    "qwen3": {},
}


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
def _randomise(model: torch.nn.Module) -> None:
    """The stock weights leave biases at zero and all norms alike, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.add_(0.1 * torch.randn_like(weight))
        elif "embed_tokens" in name:
            weight.normal_()
        else:
            gain = 3.0 if name == "lm_head.weight" else 1.0  # Widen the gaps between logits.
            weight.normal_(std=gain * weight.shape[-1] ** -0.5)


def build_tiny(family: str, folder: Path, seed: int = 0, **config: Any) -> Path:
    """Write a float32 model and its tokenizer. Keywords replace fields of its config."""
    tokenizer = _byte_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    settings = transformers.AutoConfig.for_model(
        family, **SHAPE | FAMILIES[family] | tokens | config
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
        _randomise(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
