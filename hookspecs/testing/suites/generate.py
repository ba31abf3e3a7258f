"""What every generate wrapper must do."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from typing import ClassVar

import pytest

from hookspecs.errors import EngineError, RequestError
from hookspecs.generate import Generate, GenerateOutput, GenerateRequest
from hookspecs.testing import FakeApi, call_hook, load_plugin, make_request, random_prompt
from hookspecs.testing.suites.base import Suite

Wrap = Callable[[Generate], Generate]


class GenerateSuite(Suite):
    """Its streams end properly, it lets errors through, and a client that leaves aborts."""

    patience_seconds: ClassVar[float] = 30

    @pytest.fixture
    def asked(self) -> GenerateRequest:
        """A request that the wrapper passes on. Override this fixture if it needs more fields."""
        return make_request(random_prompt(20), max_tokens=8)

    @pytest.fixture
    def wrap(self, options: Mapping[str, object]) -> Iterator[Wrap]:
        """Wraps a fake engine with a new instance's wrapper."""
        with FakeApi(max_model_len=4096) as api:

            def wrap(generate: Generate) -> Generate:
                plugin = load_plugin(self.plugin, **options)
                wrapper: Generate = call_hook(
                    plugin, "host_wrap_generate", api=api, generate=generate
                )
                assert callable(wrapper), "host_wrap_generate gave no wrapper"
                return wrapper

            yield wrap

    def test_only_the_last_output_has_a_finish_reason(
        self, wrap: Wrap, asked: GenerateRequest
    ) -> None:
        async def engine(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
            yield GenerateOutput(token_ids=[7])
            yield GenerateOutput(token_ids=[8], finish_reason="length")

        outputs = self._read(wrap(engine), asked)
        assert all(isinstance(one, GenerateOutput) for one in outputs), f"it yields {outputs}"
        assert outputs and outputs[-1].finish_reason, "its stream ends without a finish_reason"
        assert not any(one.finish_reason for one in outputs[:-1]), "it goes on after the finish"

    @pytest.mark.parametrize("error", [RequestError("too long"), EngineError("it has stopped")])
    def test_the_engine_s_errors_reach_the_client(
        self, wrap: Wrap, asked: GenerateRequest, error: Exception
    ) -> None:
        async def engine(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
            yield GenerateOutput(token_ids=[7])
            raise error

        with suppress(type(error)):
            self._read(wrap(engine), asked)
            raise AssertionError(f"it swallows the engine's {type(error).__name__}")

    def test_a_client_that_leaves_aborts_its_request(
        self, wrap: Wrap, asked: GenerateRequest
    ) -> None:
        begun, aborted = asyncio.Event(), asyncio.Event()

        async def engine(request: GenerateRequest) -> AsyncIterator[GenerateOutput]:
            try:
                yield GenerateOutput(token_ids=[7])
                begun.set()
                await asyncio.Event().wait()
            finally:
                aborted.set()

        async def leave() -> None:
            client = asyncio.create_task(_collect(wrap(engine), asked))
            await self._await(begun, "the request never reaches the engine")
            client.cancel()
            await self._await(aborted, "the request runs on after its client has left")

        asyncio.run(leave())

    def _read(self, generate: Generate, asked: GenerateRequest) -> list[GenerateOutput]:
        try:
            return asyncio.run(asyncio.wait_for(_collect(generate, asked), self.patience_seconds))
        except TimeoutError:
            raise AssertionError("its stream hangs") from None

    async def _await(self, event: asyncio.Event, problem: str) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(event.wait(), self.patience_seconds)
        assert event.is_set(), problem


async def _collect(generate: Generate, asked: GenerateRequest) -> list[GenerateOutput]:
    outputs = generate(asked)
    try:
        return [output async for output in outputs]
    finally:
        if isinstance(outputs, AsyncGenerator):
            await outputs.aclose()
