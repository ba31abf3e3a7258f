"""The configs of the models that are timed. Their weights are random."""

DENSE = {  # Llama-3-8B.
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
}
MOE = DENSE | {  # A quarter of Qwen3-30B-A3B's layers, so that transformers' copy fits too.
    "model_type": "qwen3_moe",
    "num_hidden_layers": 12,
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151_936,
}
HYBRID = DENSE | {  # A Qwen3.5 of 9 billion weights.
    "model_type": "qwen3_5_text",
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 248_320,
}
TOY = DENSE | {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
TOY |= {"hidden_size": 32, "intermediate_size": 64, "head_dim": 32, "vocab_size": 100}
