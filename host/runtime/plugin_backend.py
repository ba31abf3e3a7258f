"""A plugin's engine, behind the same handle as the built-in one."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any

import msgspec

from hookspecs import Backend, ConfigError, GenerateOutput, GenerateRequest, RequestError
from hookspecs.model_files import read_json
from host.engine.parking import size_of
from host.plugins.errors import PluginError, blame, blamed_generate
from host.plugins.manager import PluginContext, Services
from host.runtime.handle import EngineHandle, Inbox
from host.runtime.messages import Ready, ToEngine

UNREAD_ALLOWANCE = 2**22
"""What a call may add once its client is behind, in logprobs. This engine cannot be held back."""
TOO_SLOW = "the reply was read too slowly; read faster, or ask for fewer choices or logprobs"


class PluginBackend(EngineHandle):
    def __init__(self, owner: str, backend: Backend, model_dir: Path) -> None:
        super().__init__()
        self._owner = owner
        self._backend = backend
        self._model_dir = model_dir
        self._allowances: dict[str, int] = {}

    async def ready(self, services: Services) -> Ready:
        config = services.config
        with blame(self._owner, "starting its engine"):
            info = await self._backend.start(PluginContext(self._owner, services))
            asked, limit = config.max_model_len, info.max_model_len
            if asked and limit and asked > limit:
                raise ConfigError(f"--max-model-len {asked} exceeds its engine's {limit}")
        length = asked or limit or self._declared("max_position_embeddings")
        vocab_size = info.vocab_size or self._declared("vocab_size")
        config = msgspec.structs.replace(config, max_model_len=length)
        return Ready(config, vocab_size, info.name, f"engine {info.name}, a context of {length}")

    async def generate(
        self, request: GenerateRequest, accepted: Callable[[], None]
    ) -> AsyncGenerator[GenerateOutput]:
        if request.variant is not None:
            raise RequestError(f"the engine of plugin {self._owner} serves no variants", "model")
        if not request.sampling.structured_outputs:  # Else only an output shows that it is taken.
            accepted()
        # Through a queue, so that a failure or a shutdown can end a request that is stuck.
        with self._inbox() as (_, inbox):
            pump = asyncio.create_task(self._pump(request, inbox))
            try:
                while (output := await inbox.receive()) is not None:
                    accepted()
                    yield output
            finally:
                pump.cancel()

    def park_call(self, call_id: str, parked: bool) -> None:
        if parked:
            self._allowances[call_id] = UNREAD_ALLOWANCE
        else:
            del self._allowances[call_id]

    async def ask(self, question: Callable[[int], ToEngine]) -> Any:
        raise RequestError(
            f"this needs the built-in engine, and plugin {self._owner} replaces it", status=501
        )

    async def metrics(self) -> bytes:
        self.require_alive()
        return b""

    async def _pump(self, request: GenerateRequest, inbox: Inbox) -> None:
        try:
            generate = blamed_generate(self._owner, "its engine", self._backend.generate)
            async for output in generate(request):
                if request.call_id in self._allowances:
                    self._allowances[request.call_id] -= size_of(output)
                    if self._allowances[request.call_id] < 0:
                        raise RequestError(TOO_SLOW, status=408)
                inbox.put_nowait(output)
            inbox.put_nowait(None)
        except Exception as error:
            inbox.put_nowait(error)
        except asyncio.CancelledError:  # If it came from inside the engine, a client still waits.
            inbox.put_nowait(PluginError(f"plugin {self._owner}: the engine cancelled the request"))
            raise

    def _declared(self, key: str) -> int:
        path = self._model_dir / "config.json"
        raw = read_json(path)
        if not isinstance(value := (raw.get("text_config") or raw).get(key), int):
            raise ConfigError(f"neither plugin {self._owner}'s engine nor {path} gives {key}")
        return value
