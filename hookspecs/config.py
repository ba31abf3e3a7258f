"""The host's own settings."""

from typing import Annotated, Literal

from msgspec import Meta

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
        option("The weights' type; auto keeps the checkpoint's.", changes_results=True),
    ] = "auto"
    quantization: Annotated[
        Literal["int8"] | None,
        option("Round the matrices to 8 bits as they load, for the CPU.", changes_results=True),
    ] = None
    generation_config: Annotated[
        Literal["auto", "none"],
        option("auto takes requests' defaults from the model's generation_config.json."),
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
        option("Compute threads of each rank. Default: its share of the usable cores."),
    ] = None
    max_model_len: Annotated[
        Count | None,
        option("Most tokens in a prompt and its reply. Default: the model's, or the cache's size."),
    ] = None
    max_num_seqs: Annotated[Count, option("Most requests that run at once.")] = 128
    max_num_batched_tokens: Annotated[Count, option("Most tokens that one step computes.")] = 512
    kv_cache_tokens: Annotated[
        Count | None,
        option(
            "Size of the KV cache. Default: 4 GiB's worth, or half of the free memory; "
            "on a GPU, what is free."
        ),
    ] = None
    recurrent_states: Annotated[
        Annotated[int, Meta(ge=2, lt=2**31)] | None,
        option(
            "States that a recurrent model keeps, for running requests and as checkpoints. "
            "Default: --max-num-seqs and 2 GiB's worth, or a quarter of the free memory."
        ),
    ] = None
    enable_prefix_caching: Annotated[bool, option("Reuse the KV of prompts seen before.")] = True
    session_ttl: Annotated[
        Annotated[float, Meta(ge=0)],
        option("Seconds after a session's last request for which its KV is evicted last."),
    ] = 300.0
    max_sessions: Annotated[Count, option("Most sessions; beyond it, the oldest ends.")] = 4096
    tensor_parallel_size: Annotated[
        Annotated[int, Meta(ge=1, le=1024)],
        option("Ranks that share the model, each a process with a slice.", changes_results=True),
    ] = 1
    nnodes: Annotated[Count, option("Machines that the ranks are spread over.")] = 1
    node_rank: Annotated[
        Annotated[int, Meta(ge=0)], option("This machine's number. Only number 0 serves requests.")
    ] = 0
    master_addr: Annotated[
        Text, option("With --nnodes, the address of machine 0 that the others reach.")
    ] = "127.0.0.1"
    master_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)], option("With --nnodes, the port where they meet.")
    ] = 29501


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
        Text | None, option("Require this bearer token on every route but /health.")
    ] = None
    admin: Annotated[bool, option("Serve the routes that inspect or change the server.")] = False
    allowed_origins: Annotated[
        tuple[Text, ...], option("Origins whose web pages may call the server, or * for all.")
    ] = ()
    max_body_mb: Annotated[Count, option("Most MiB in a request's body.")] = 16
    max_queued_requests: Annotated[
        Annotated[int, Meta(ge=0, lt=2**31)],
        option("Most open requests beyond --max-num-seqs; further ones get a 429."),
    ] = 4096
    response_store_mb: Annotated[
        Count, option("MiB of responses kept for previous_response_id; the oldest go first.")
    ] = 64
    metrics_prefix: Annotated[
        Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")],
        option("What stands before the colon in every metric's name."),
    ] = "host"
    shutdown_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=86400)],
        option("Seconds that open requests have to finish after SIGTERM or Ctrl-C."),
    ] = 25.0
    health_timeout: Annotated[
        Annotated[float, Meta(ge=1, le=86400)],
        option("Seconds without progress, as in one step, after which /health fails."),
    ] = 20.0
