"""The plugin API of hookhost. A plugin imports this package, and never `host`."""

from hookspecs.backend import Backend, BackendInfo
from hookspecs.chat import (
    ChatFormat,
    ChatOutput,
    ChatTemplate,
    Part,
    ReplyFormat,
    ReplyParser,
    ReplySpec,
    Tool,
    ToolCall,
    Usage,
)
from hookspecs.config import Config
from hookspecs.context import (
    ApiContext,
    Context,
    EngineContext,
    Metrics,
    PauseMode,
    Tokenizer,
    WorkerContext,
)
from hookspecs.decoding import Drafter, DraftModel, LogitsProcessor
from hookspecs.embeddings import EmbeddingProvider, TableSpec
from hookspecs.errors import ConfigError, ContextLengthError, EngineError, RequestError
from hookspecs.generate import (
    FinishReason,
    Generate,
    GenerateOutput,
    GenerateRequest,
    Media,
    SamplingParams,
    StructuredOutputs,
    TokenLogprobs,
)
from hookspecs.kv import CacheGroup, CacheLayout, Export, KVConnector, KVTransport, Lease, Load
from hookspecs.media import MediaEncoder, MediaReader, Reading
from hookspecs.options import Count, Options, option
from hookspecs.plugin import API_VERSION, Plugin, hookimpl
from hookspecs.pooling import Pooler
from hookspecs.scheduling import (
    RequestView,
    SchedulerView,
    SchedulingPolicy,
    StepKind,
    StepPlan,
    StepReport,
)
from hookspecs.shards import Shard, Strip
from hookspecs.weights import Model, WeightUpdate

__all__ = [
    "API_VERSION",
    "ApiContext",
    "Backend",
    "BackendInfo",
    "CacheGroup",
    "CacheLayout",
    "ChatFormat",
    "ChatOutput",
    "ChatTemplate",
    "Config",
    "ConfigError",
    "Context",
    "ContextLengthError",
    "Count",
    "DraftModel",
    "Drafter",
    "EmbeddingProvider",
    "EngineContext",
    "EngineError",
    "Export",
    "FinishReason",
    "Generate",
    "GenerateOutput",
    "GenerateRequest",
    "KVConnector",
    "KVTransport",
    "Lease",
    "Load",
    "LogitsProcessor",
    "Media",
    "MediaEncoder",
    "MediaReader",
    "Metrics",
    "Model",
    "Options",
    "Part",
    "PauseMode",
    "Plugin",
    "Pooler",
    "Reading",
    "ReplyFormat",
    "ReplyParser",
    "ReplySpec",
    "RequestError",
    "RequestView",
    "SamplingParams",
    "SchedulerView",
    "SchedulingPolicy",
    "Shard",
    "StepKind",
    "StepPlan",
    "StepReport",
    "Strip",
    "StructuredOutputs",
    "TableSpec",
    "TokenLogprobs",
    "Tokenizer",
    "Tool",
    "ToolCall",
    "Usage",
    "WeightUpdate",
    "WorkerContext",
    "hookimpl",
    "option",
]
