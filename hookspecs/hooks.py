"""Every hook. A plugin implements those it needs, with any subset of their arguments.

Plugins are called in the order of `--plugins`, and then those that a claim activated. Unless a
hook says otherwise, an exception stops the start-up with a message that names the plugin.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookspecs.backend import Backend
from hookspecs.chat import ChatFormat, ChatTemplate
from hookspecs.checkpoints import Checkpoint
from hookspecs.config import Config
from hookspecs.context import ApiContext, EngineContext, Tokenizer, WorkerContext
from hookspecs.decoding import Drafter, LogitsProcessor
from hookspecs.embeddings import EmbeddingProvider, TableSpec
from hookspecs.generate import Generate
from hookspecs.kv import CacheLayout, KVConnector, KVTransport
from hookspecs.media import MediaEncoder, MediaReader
from hookspecs.models import Builder, ModelConfig
from hookspecs.plugin import hookspec
from hookspecs.pooling import Pooler
from hookspecs.scheduling import SchedulingPolicy
from hookspecs.shards import Shard
from hookspecs.weights import Model

if TYPE_CHECKING:
    from fastapi import APIRouter
    from starlette.types import ASGIApp
    from torch import Tensor


@hookspec
def host_command(name: str, argv: list[str]) -> int:
    """The `host` command, for a plugin that claims `command.NAME`. Since API 1.1.

    Run `host NAME ARGV...` and return its exit status. No other hook runs, and
    the plugin has its default options. `ConfigError` prints one line and exits with status 1. The
    first line of the class's docstring describes the command in `host --help`. The host's own
    commands cannot be replaced.
    """
    raise NotImplementedError


@hookspec
def host_check_config(config: Config) -> None:
    """Launcher, before anything starts. Raise `ConfigError` to refuse the settings."""


@hookspec
def host_generate_backend(config: Config) -> Backend | None:
    """Launcher, once, after `host_check_config`. An answer replaces the built-in engine.

    Two answers are an error, and so is another plugin with a hook of the engine or the workers.
    """


@hookspec
def host_model_source(config: Config, scratch: Path) -> Path | None:
    """Launcher, before the host looks for `config.model`. Return its folder. Since API 1.1.

    The folder has a config.json and the tokenizer's files, as a Hugging Face model's does, and all
    that the plugin's `host_checkpoint` needs. It may be `scratch`, which is empty, and lasts as
    long as the server. None declines. Two answers at one level are an error.

    The claim `suffix.WORD` matches a model whose name ends with that word after `.`, `-` or `_`,
    in any case. The claim `tagged` matches a name that ends in `:TAG`.
    """


@hookspec
def host_chat_format(config: Config, template: ChatTemplate) -> ChatFormat | None:
    """API process, once, while the model loads. Return how it writes replies. Since API 1.1.

    Decide by the template, never by the model's name, and decline with None if
    `config.tool_call_parser` names another format. Named plugins are asked first, then those with
    a claim, and last the bundled formats. Two answers at one level are an error. An exception from
    the format or its parser harms only that request.
    """


@hookspec
def host_media_reader(folder: Path, tokenizer: Tokenizer) -> MediaReader | None:
    """API process, once, while the model loads. Return how it reads images. Since API 1.1.

    None declines. Two answers at one level are an error. The reader is used only if the workers
    have an encoder.
    """


@hookspec
def host_routes(api: ApiContext) -> APIRouter | None:
    """API process, once. The routes are served behind `--api-key`; one taken twice is an error.

    Add a route that changes the server only if `api.config.admin` is set.
    """


@hookspec
def host_middleware(api: ApiContext, app: ASGIApp) -> ASGIApp | None:
    """API process, once, after `host_routes`. Return an ASGI app that wraps `app`. Since API 1.1.

    It sees every HTTP and WebSocket request that has passed `--api-key`, `/health` included, but
    no lifespan. The first plugin listed is outermost. It may raise `RequestError` to refuse, and
    any other exception harms only that request. `app` answers its own errors with a response.

    Generate wrappers run in a copy of the request's `contextvars` context, so a `ContextVar` can
    tell them who is calling.
    """


@hookspec
def host_llm_methods(api: ApiContext) -> Mapping[str, Callable[..., Awaitable[object]]] | None:
    """In a script, once, in place of `host_routes`. Each function becomes a method of `LLM`."""


@hookspec
def host_wrap_generate(api: ApiContext, generate: Generate) -> Generate | None:
    """API process, once. Return a wrapper that every request passes through.

    The first plugin listed is outermost, so it is asked last. The wrapper may change the request,
    and the reply then follows the changed one; a further request of its own needs another
    `request_id`. It may raise `RequestError` to refuse; any exception harms only that request.

    `generate` leads only through the later plugins' wrappers. A route must use `api.generate`.
    """


@hookspec
def host_engine_init(engine: EngineContext) -> None:
    """Engine core, after the model has loaded and before the first step."""


@hookspec
def host_scheduling_policy(engine: EngineContext) -> SchedulingPolicy | None:
    """Engine core, once, after `host_engine_init`. Two answers are an error."""


@hookspec
def host_drafter(engine: EngineContext) -> Drafter | None:
    """Engine core, once, after `host_scheduling_policy`. Two answers are an error. Since API 1.1.

    With an answer, a GPU's steps are not overlapped.
    """


@hookspec
def host_kv_connector(
    engine: EngineContext, layout: CacheLayout, handshakes: Sequence[bytes]
) -> KVConnector | None:
    """Engine core, once, after `host_scheduling_policy`. Any number of plugins may answer.

    `handshakes` are of this plugin's transports, in the order of the ranks.
    """


@hookspec
def host_checkpoint(
    worker: WorkerContext, folder: Path, raw_config: Mapping[str, Any]
) -> Checkpoint | None:
    """Each worker, after `host_worker_prepare`. Return the model's tensors. Since API 1.1.

    None declines, and then the host reads plain safetensors files. Two answers at one level are an
    error. With an answer, families do not see the config's `quantization_config`, and the name
    and version of the package become part of the KV fingerprint.

    Before a model is downloaded, it also runs once in another process, on a folder without weights.
    There a `ConfigError` stops the download, unless it is `model_files.MissingWeights`.
    """


@hookspec
def host_model_family(worker: WorkerContext, raw_config: Mapping[str, Any]) -> ModelConfig | None:
    """Each worker, after `host_checkpoint`. Return the family for this config.json.

    Since API 1.1. None declines, and `ConfigError` refuses the model. Named plugins are asked
    first, then the host's and the bundled families, then those that claim `model_type.TYPE`, and
    last the transformers fallback. Two answers at one level are an error, and an answer that lacks
    the checkpoint's method in its `quant_methods` is passed over. The name and version of the
    package that answers become part of the KV fingerprint, unless it is bundled.

    Before a model is downloaded, it and the config's `build` also run once in another process.
    """


@hookspec
def host_worker_prepare(worker: WorkerContext) -> None:
    """Each worker, first of all: before its family, its device and the process group are chosen.

    Register a model with transformers here at the latest, for the fallback to find it.
    """


@hookspec
def host_worker_init(worker: WorkerContext) -> None:
    """Each worker, after the device and the process group, and before any weight is read."""


@hookspec
def host_embedding_provider(worker: WorkerContext, table: TableSpec) -> EmbeddingProvider | None:
    """Each worker, for each table, before it is allocated or read. Two answers are an error.

    A table that has a provider cannot be changed by a weight update. A plugin with this hook
    cannot be used with `--load-format dummy`.
    """


@hookspec
def host_pooler(worker: WorkerContext, builder: Builder, folder: Path) -> Pooler | None:
    """Each worker, after the family's `build` and before any weight is read. Since API 1.1.

    Declare a head's weights to `builder`, without `split`. None declines, and any number of plugins
    may answer. For a plugin with this hook, the host also downloads the subfolders that the
    model's modules.json lists, and takes a checkpoint without a language model's head.

    Before a model is downloaded, it also runs once in another process.
    """


@hookspec
def host_media_encoder(
    worker: WorkerContext, builder: Builder, folder: Path
) -> MediaEncoder | None:
    """Each worker, after `host_pooler`, if the model's family `takes_media`. Since API 1.1.

    Declare the tower's weights to `builder`, without `split`. Here the tensors that the family
    skips go by their names in the checkpoint, and no variant changes them. To decline, declare
    nothing and return None. Two answers at one level are an error. The name and version of the
    package that answers become part of the KV fingerprint.
    """


@hookspec
def host_model_loaded(worker: WorkerContext, model: Model) -> None:
    """Each worker, after the weights have loaded and before the KV cache is sized."""


@hookspec
def host_logits_processor(worker: WorkerContext) -> LogitsProcessor | None:
    """Rank 0's worker, which alone samples, after `host_model_loaded`. Since API 1.1.

    Any number of plugins may answer, and their processors apply in their order. On a GPU, steps
    are not overlapped while a request that a processor wants is decoding.
    """


@hookspec
def host_kv_transport(
    worker: WorkerContext,
    layout: CacheLayout,
    caches: Mapping[str, Tensor],
    shards: Mapping[str, Shard],
) -> KVTransport | None:
    """Each worker, once the cache exists. By group, `caches` has a tensor that never moves.

    It is contiguous, and its first index is the block. Copy a block's bytes as they are: their
    meaning is the same on the same rank, wherever the fingerprint is. Any thread may read and
    write the blocks of its lease.

    Since API 1.1, `shards` says which part of each group's blocks this rank holds. The bytes of a
    whole row mean the same wherever the engine's `unsharded_fingerprint` is the same.
    """


@hookspec
def host_worker_destroy(worker: WorkerContext) -> None:
    """Each worker, at shutdown or after a failed start, in reverse order.

    It runs once, and only if the start got past the plugin's `host_worker_init`. It is treated as
    a function given to `worker.defer`.
    """
