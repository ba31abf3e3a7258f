"""An engine with vLLM's `AsyncLLM` interface, as a `hookspecs.Backend`."""

from collections.abc import AsyncIterator, Callable, Collection
from typing import Any

from hookhost_engine_compat.duck import call_if_present, describe, is_a, settle
from hookhost_engine_compat.inputs import engine_params, engine_prompt
from hookhost_engine_compat.outputs import OutputReader
from hookhost_engine_compat.reaper import Reaper
from hookhost_engine_compat.supervisor import Supervisor
from hookspecs import (
    BackendInfo,
    ConfigError,
    Context,
    EngineError,
    GenerateOutput,
    GenerateRequest,
    RequestError,
)
from hookspecs.compat import GenerateAdapter


class CompatBackend:
    def __init__(
        self, name: str, build: Callable[[], Any], keywords: Collection[str] | None
    ) -> None:
        self._name = name
        self._build = build
        self._keywords = keywords

    async def start(self, context: Context) -> BackendInfo:
        reaper = Reaper()
        context.defer(reaper.close)
        engine = await settle(self._build())
        reaper.engine_started()
        self._supervisor = Supervisor(engine, context)
        await self._supervisor.start()
        if not callable(getattr(engine, "generate", None)):
            raise ConfigError(f"{self._name} gave a {type(engine).__name__}, which has no generate")
        self._generate = GenerateAdapter(engine.generate, self._keywords)
        model = getattr(engine, "model_config", None)
        model = model or await call_if_present(engine, "get_model_config")
        return BackendInfo(
            name=self._name,
            vocab_size=await call_if_present(model, "get_vocab_size"),
            max_model_len=getattr(model, "max_model_len", None),
        )

    async def generate(self, request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
        reader, results = OutputReader(request), None
        try:
            results = await settle(self._submit(request))
            async for result in results:
                if not reader.finished and (output := reader.read(result)):
                    yield output
            if not reader.finished:
                raise RuntimeError("its stream ended before the request had finished")
        except RequestError:
            raise
        except Exception as error:
            if self._supervisor.died(error):
                raise EngineError(f"the engine stopped: {describe(error)}") from error
            raise _for_client(error) from error
        finally:
            if results is not None and not reader.finished:
                await self._supervisor.abort(request.request_id)
            await call_if_present(results, "aclose")

    def _submit(self, request: GenerateRequest) -> Any:
        """The one call of the engine's `generate`."""
        return self._generate(
            engine_prompt(request),
            engine_params(request),
            request.request_id,
            session_id=request.session_id,
            priority=request.priority or None,
        )


def _for_client(error: BaseException) -> Exception:
    """A refusal if the request was at fault, and otherwise an error that says what happened."""
    if is_a(error, "EngineGenerateError") and error.__cause__:  # It has no message of its own.
        error = error.__cause__
    if status := getattr(error, "http_status", None):
        return RequestError(str(error), status=int(status))
    if isinstance(error, ValueError) or is_a(error, "VLLMClientError"):
        field = getattr(error, "parameter", None)
        return RequestError(str(error), field if isinstance(field, str) else None)
    problem = describe(error)
    if isinstance(error, TypeError) and "unexpected keyword" in problem:
        problem += "; if generate is a proxy, name what its engine takes in --engine-keywords"
    return RuntimeError(f"the engine failed with {problem}")
