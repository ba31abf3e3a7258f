"""The host's own settings."""

from typing import Annotated, Literal

from msgspec import Meta

from hookspecs.generate import LogprobsMode
from hookspecs.options import Count, Options, option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Text = Annotated[str, Meta(min_length=1)]


class EngineConfig(Options, frozen=True):
    """The settings that a server and `LLM` share."""

    model: Annotated[
        Text, option("A Hugging Face id, or a folder of safetensors.", changes_results=True)
    ] = DEFAULT_MODEL
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"],
        option(
            "The weights' dtype; auto keeps the checkpoint's. half is float16.",
            changes_results=True,
        ),
    ] = "auto"
    quantization: Annotated[
        Literal["int8"] | None,
        option("Quantize the weights as they load. CPU only.", changes_results=True),
    ] = None
    precision: Annotated[
        Literal["exact", "fast"],
        option(
            "fast runs attention and 16-bit matmuls in 16-bit integers, on x86 CPUs with AVX2.",
            changes_results=True,
        ),
    ] = "exact"
    kv_cache_dtype: Annotated[
        Literal["auto", "int8"],
        option("int8 about halves the KV cache. CPU only.", changes_results=True),
    ] = "auto"
    generation_config: Annotated[
        Literal["auto", "none"],
        option("auto takes sampling defaults from the model's generation_config.json."),
    ] = "auto"
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        option("Where the model runs; auto takes a GPU if it can.", changes_results=True),
    ] = "auto"
    ops: Annotated[
        Literal["auto", "reference", "native", "triton"],
        option("C kernels (native), GPU kernels (triton) or plain torch.", changes_results=True),
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"],
        option("dummy makes random weights, and needs only config.json.", changes_results=True),
    ] = "auto"
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        option("Compute threads per rank. Default: its share of the usable cores."),
    ] = None
    max_model_len: Annotated[
        Count | None,
        option(
            "The context length, such as 32k. Default: the model's, or the KV cache's size if less."
        ),
    ] = None
    max_num_seqs: Annotated[Count, option("The limit on running requests.")] = 128
    max_num_batched_tokens: Annotated[
        Count,
        option(
            "The token budget of one step. If not given, a GPU takes 2048 or 8192, by its size."
        ),
    ] = 512
    kv_cache_tokens: Annotated[
        Count | None,
        option(
            "Size of the KV cache, in tokens. "
            "Default: as many as fit in 4 GiB, or in half of the free memory if that is less. "
            "On a GPU, all that fit."
        ),
    ] = None
    recurrent_states: Annotated[
        Annotated[int, Meta(ge=2, lt=2**31)] | None,
        option(
            "A hybrid model's recurrent states: one per running request, and the rest as "
            "checkpoints for prefix caching. "
            "Default: --max-num-seqs plus as many as fit in 2 GiB, "
            "within a quarter of the free memory."
        ),
    ] = None
    enable_prefix_caching: Annotated[bool, option("Reuse the KV of prompts seen before.")] = True
    session_ttl: Annotated[
        Annotated[float, Meta(ge=0)],
        option("Seconds for which an idle session's KV blocks are evicted last."),
    ] = 300.0
    max_sessions: Annotated[Count, option("The limit on open sessions.")] = 4096
    tensor_parallel_size: Annotated[
        Annotated[int, Meta(ge=1, le=1024)],
        option("The number of ranks to shard the model across.", changes_results=True),
    ] = 1
    nnodes: Annotated[Count, option("The number of nodes that run ranks.")] = 1
    node_rank: Annotated[
        Annotated[int, Meta(ge=0)], option("This node's number. Only node 0 serves HTTP.")
    ] = 0
    master_addr: Annotated[
        Text, option("With --nnodes, the address at which the others reach node 0.")
    ] = "127.0.0.1"
    master_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)], option("With --nnodes, node 0's rendezvous port.")
    ] = 29501
    revision: Annotated[
        Text | None,
        option(
            "The branch, tag or commit of a model from the hub. Default: main.",
            changes_results=True,
        ),
    ] = None


class Config(EngineConfig, frozen=True):
    """All of the host's settings. None stands for a default that depends on the machine."""

    host: Annotated[Text, option("The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)], option("The port to listen on; 0 picks a free one.")
    ] = 8000
    served_model_name: Annotated[
        Text | None, option("The model's name in the API. Default: as it was given.")
    ] = None
    api_key: Annotated[
        Text | None,
        option(
            "Require this key on every route but /health. "
            "Default: HOOKHOST_API_KEY or VLLM_API_KEY."
        ),
    ] = None
    admin: Annotated[bool, option("Serve the routes that inspect or change the server.")] = False
    allowed_origins: Annotated[
        tuple[Text, ...], option("Origins whose web pages may call the server, or * for all.")
    ] = ()
    max_body_mb: Annotated[Count, option("The maximum size of a request's body, in MiB.")] = 16
    max_queued_requests: Annotated[
        Annotated[int, Meta(ge=0, lt=2**31)],
        option("The limit on open requests beyond --max-num-seqs. More get a 429."),
    ] = 4096
    response_store_mb: Annotated[
        Count, option("MiB of responses kept for previous_response_id; the oldest go first.")
    ] = 64
    sse_keep_alive_interval: Annotated[
        Annotated[float, Meta(ge=0, le=86_400)],
        option("Seconds of silence after which a stream sends a keep-alive. 0 sends none."),
    ] = 10.0
    metrics_prefix: Annotated[
        Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")],
        option("The prefix of metric names, before the colon."),
    ] = "host"
    shutdown_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=86400)],
        option("Seconds that open requests have to finish after SIGTERM or Ctrl-C."),
    ] = 25.0
    health_timeout: Annotated[
        Annotated[float, Meta(ge=1, le=86400)],
        option("/health fails after this many seconds without engine progress."),
    ] = 20.0
    auto_plugins: Annotated[
        bool, option("Also load the installed plugins that claim the model, without --plugins.")
    ] = True
    tokenizer: Annotated[
        Text | None,
        option("A Hugging Face id or a folder, in place of the model's own.", changes_results=True),
    ] = None
    chat_template: Annotated[
        Text | None,
        option("A Jinja file or template, in place of the model's own.", changes_results=True),
    ] = None
    logprobs_mode: Annotated[
        LogprobsMode, option("The default of that request field.", changes_results=True)
    ] = "raw_logprobs"
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        option("The most of each GPU's memory to use. Default: what is free, less a margin."),
    ] = None
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        option("The lowest level that the host and its plugins log."),
    ] = "info"
    batch_invariant: Annotated[
        bool,
        option(
            "On a GPU, give a request the same bits in any batch, as the CPU always does.",
            changes_results=True,
        ),
    ] = False
    enforce_eager: Annotated[bool, option("On a GPU, do not use CUDA graphs.")] = False
    tool_call_parser: Annotated[
        Text | None,
        option(
            "The format of tool calls, such as hermes. Default: the one that the template writes.",
            changes_results=True,
        ),
    ] = None
    reasoning_parser: Annotated[
        Text | None,
        option(
            "The markers of reasoning, such as qwen3, or none. Default: the template's.",
            changes_results=True,
        ),
    ] = None
