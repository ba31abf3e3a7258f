"""Hugging Face's name for each of GGUF's, without `blk.N.` and `model.layers.N.`.

A key is a whole name, or else a module, which has a `.weight` and may have a `.bias`.
"""

OUTER = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "output_norm": "model.norm",
    "output_hc_norm": "model.hyper_connection_mixer.hc_norm",
    "output_hc_down": "model.hyper_connection_mixer.input_mix_weight_down",
    "output_hc_up": "model.hyper_connection_mixer.input_mix_weight_up",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
DECODER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{
        f"ffn_{part}{suffix}": f"mlp.{module}{part}_proj"
        for part in ("gate", "up", "down")
        for suffix, module in [("", ""), ("_exps", "experts.{}."), ("_shexp", "shared_expert.")]
    },
}
HYBRID = DECODER | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "indexer.q_proj": "self_attn.indexer.index_qk_proj",
    "indexer.q_norm": "self_attn.indexer.q_layernorm",
    "indexer.k_norm": "self_attn.indexer.k_layernorm",
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{
        f"hc_{block}_{part}": f"{module}_hyper_connection.{name}"
        for block, module in [("attn", "attn"), ("ffn", "mlp")]
        for part, name in [
            ("norm", "hc_norm"),
            ("down", "input_mix_weight_down"),
            ("up", "input_mix_weight_up"),
            ("inject", "block_inject_weight"),
        ]
    },
}
GEMMA4 = DECODER | {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}


def translate(name: str, names: dict[str, str]) -> str | None:
    module, _, kind = name.rpartition(".")
    if name not in names and module in names and kind in ("weight", "bias"):
        return f"{names[module]}.{kind}"
    return names.get(name)
