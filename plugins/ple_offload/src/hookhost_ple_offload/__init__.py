"""A hookhost plugin that keeps giant embedding tables out of the workers."""

from typing import TYPE_CHECKING

from hookhost_ple_offload.options import PleOptions
from hookspecs import ConfigError, EmbeddingProvider, Plugin, TableSpec, WorkerContext, hookimpl

if TYPE_CHECKING:
    from hookhost_ple_offload.provider import Rank


class PleOffload(Plugin):
    """Keep per-layer embedding tables in one process for the machine, in RAM or on disk."""

    requires_api = (1, 0)
    Options = PleOptions
    options: PleOptions
    _rank: "Rank | None" = None

    @hookimpl
    def host_embedding_provider(self, worker: WorkerContext, table: TableSpec) -> EmbeddingProvider:
        # Imported here, since the table process imports this package and must begin small.
        from hookhost_ple_offload.provider import Provider, Rank

        self._rank = self._rank or Rank(self.options, worker)
        return Provider(self._rank, table)

    @hookimpl
    def host_model_loaded(self, worker: WorkerContext) -> None:
        if not self._rank:
            raise ConfigError(
                f"{worker.config.model} has no per-layer embedding table; "
                "qwen4_exp and gemma4 models do"
            )
