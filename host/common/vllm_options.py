"""vLLM's spellings of the host's options, and advice for the options that the host lacks."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from host.common.keys import normalize

SHORT_FLAGS = {"tensor_parallel_size": "-tp", "quantization": "-q"}
SIZES = "max_model_len", "max_num_batched_tokens", "kv_cache_tokens"
UNITS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
VALUES: Mapping[str, Mapping[str, str | None]] = {
    "dtype": {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32"},
    "generation_config": {"vllm": "none"},
    "load_format": {"safetensors": "auto"},
    "log_level": {
        level.upper(): level for level in ("debug", "info", "warning", "error", "critical")
    },
    "max_model_len": {"auto": None, "-1": None},
}

NEEDLESS = "is not needed"
OPPOSITE = "has no counterpart here; leave it out"
ADVICE = {
    "async_scheduling": f"{NEEDLESS}: the host overlaps steps where it can",
    "enable_chunked_prefill enable_prompt_tokens_details "
    "enable_tokenizer_info_endpoint enable_request_id_headers enable_log_requests": (
        f"{NEEDLESS}: that is always on"
    ),
    "block_size": f"{NEEDLESS}: a KV block always has 32 tokens",
    "calculate_kv_scales": f"{NEEDLESS}: --kv-cache-dtype int8 scales each vector by itself",
    "chat_template_content_format": f"{NEEDLESS}: a message's text parts are joined",
    "compilation_config max_seq_len_to_capture O": (
        f"{NEEDLESS}: the host does not use torch.compile, and captures steps where it can"
    ),
    "cpu_offload_gb": "is not supported; use --device cpu, or --tensor-parallel-size",
    "data_parallel_size dp": "is not supported; start a server for each, behind a load balancer",
    "disable_custom_all_reduce distributed_executor_backend": (
        f"{NEEDLESS}: the host starts its own ranks; for several machines use --nnodes"
    ),
    "disable_log_requests disable_log_stats disable_uvicorn_access_log uvicorn_log_level": (
        "is --log-level here; warning leaves out the line for each request"
    ),
    "download_dir": "is not supported; set HF_HUB_CACHE in the environment",
    "enable_auto_tool_choice": (
        f"{NEEDLESS}: tools are always on, and their format comes from the chat template"
    ),
    "enable_expert_parallel pipeline_parallel_size pp": (
        "is not supported; use --tensor-parallel-size"
    ),
    "enable_lora": f"{NEEDLESS}: name the LoRA plugin from `host plugins` in --plugins",
    "fully_sharded_loras lora_dtype max_cpu_loras max_lora_rank max_loras": (
        f"{NEEDLESS}: a batch may have any number of adapters, of any rank"
    ),
    "enable_reasoning": f"{NEEDLESS}: reasoning is found from the chat template",
    "guided_decoding_backend structured_outputs_config": f"{NEEDLESS}: the host uses llguidance",
    "hf_overrides rope_scaling rope_theta": "is not supported; edit config.json in a local copy",
    "hf_token": "is not supported; set HF_TOKEN in the environment",
    "kv_cache_memory_bytes num_gpu_blocks_override": "is --kv-cache-tokens here, in tokens",
    "kv_transfer_config": "is not supported; name a KV connector in --plugins (see host plugins)",
    "limit_mm_per_prompt": "is not supported; the plugin that reads images has --max-images",
    "max_logprobs": "is not supported: the limit is always 20",
    "model_impl": f"{NEEDLESS}: a model without a native family runs through transformers",
    "override_generation_config": "is not supported; edit generation_config.json in a local copy",
    "code_revision tokenizer_revision": f"{NEEDLESS}: --revision pins all of a model's files",
    "runner task convert": (
        f"{NEEDLESS}: an encoder gives embeddings or scores by itself, and a decoder does with a "
        "pooler from `host plugins` in --plugins"
    ),
    "scheduling_policy": f"{NEEDLESS}: a request's priority always counts",
    "seed": f"{NEEDLESS}: give a request its own seed",
    "speculative_config": "is not supported; name a drafter from `host plugins` in --plugins",
    "ssl_ca_certs ssl_certfile ssl_keyfile root_path": "is not supported; use a reverse proxy",
    "swap_space": f"{NEEDLESS}: a preempted request is recomputed",
    "tokenizer_mode": f"{NEEDLESS}: the host uses tokenizer.json",
    "trust_remote_code": (
        f"{NEEDLESS}: the host runs no code from a model's folder, and a new family is a plugin"
    ),
}


def respell(name: str, value: object) -> object:
    """A value of one of the host's options, as the host spells it."""
    if name in SIZES and (size := re.fullmatch(r"(\d+(?:\.\d+)?)([kmKM])", str(value))):
        return int(Decimal(size[1]) * UNITS[size[2]])
    return VALUES.get(name, {}).get(str(value).removeprefix("torch."), value)


def advise(words: Iterable[str]) -> str:
    """What to do about those of these flags or keywords that are vLLM's. Empty if none is."""
    known = {name: advice for names, advice in ADVICE.items() for name in names.split()}
    lines = []
    for word in words:
        name = normalize(word.lstrip("-")).partition(".")[0]
        if advice := known.get(name) or (name[:3] == "no_" and name[3:] in known and OPPOSITE):
            lines.append(f"vLLM's {word} {advice}")
    return ". ".join(lines)
