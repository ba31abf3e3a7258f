"""A tokenizer for a dummy model whose folder has none."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hookspecs.model_files import read_json

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def dummy_tokenizer(folder: Path) -> Any:
    """Text becomes one token a byte. Every other token reads as its number, so that it streams."""
    config = read_json(folder / "config.json")
    size = (config.get("text_config") or config).get("vocab_size", 0)
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"<{token}>" for token in range(len(pieces), size)]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=CHAT_TEMPLATE
    )
