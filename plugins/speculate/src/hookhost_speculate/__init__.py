"""A hookhost plugin that generates several tokens a step, with the very same output."""

from typing import Annotated, Literal

from msgspec import Meta

from hookhost_speculate.drafter import MOST_TOKENS, Speculator
from hookspecs import (
    ConfigError,
    Drafter,
    DraftModel,
    EngineContext,
    Options,
    Plugin,
    WorkerContext,
    hookimpl,
    option,
)


class SpeculateOptions(Options, frozen=True):
    num_speculative_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_TOKENS)] | Literal["auto"],
        option("Tokens to draft for a request in a step. auto drafts only as many as pay."),
    ] = "auto"
    speculative_model: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        option("A small model with the same vocabulary, to draft what matching cannot."),
    ] = None
    speculative_model_quantization: Annotated[
        Literal["int8"] | None, option("Quantize that model as it loads, as --quantization does.")
    ] = None


class Speculate(Plugin):
    """Generate several tokens a step by speculative decoding, with the same output."""

    requires_api = (1, 1)
    Options = SpeculateOptions
    options: SpeculateOptions
    _model: DraftModel | None = None

    @hookimpl
    def host_check_config(self) -> None:
        if self.options.speculative_model_quantization and not self.options.speculative_model:
            raise ConfigError("--speculative-model-quantization needs --speculative-model")

    @hookimpl
    def host_model_loaded(self, worker: WorkerContext) -> None:
        if (name := self.options.speculative_model) and worker.rank == 0:
            self._model = worker.open_model(name, self.options.speculative_model_quantization)

    @hookimpl
    def host_drafter(self, engine: EngineContext) -> Drafter:
        asked = self.options.num_speculative_tokens
        drafter = Speculator(None if asked == "auto" else asked, self._model, engine.clock)
        engine.on_step(drafter.costs.learn)
        return drafter
