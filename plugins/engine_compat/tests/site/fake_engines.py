"""Engines with vLLM's three signatures, which write down what they are asked.

They spell the alphabet in the tiny checkpoint's tokens. A `cache_salt` can ask for a fault.
"""

import asyncio
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from hookspecs import Plugin, RequestError, hookimpl

LETTER_A = 67


def odds(token):
    return {
        token: SimpleNamespace(logprob=-2.0, rank=3),
        5: SimpleNamespace(logprob=-0.5, rank=1),
        6: SimpleNamespace(logprob=-1.0, rank=2),
    }


class Base:
    errored = False

    def __init__(self, journal, model, max_num_seqs=None):
        self.journal = Path(journal)
        self.child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        self.note("start", model=model, max_num_seqs=max_num_seqs, child=self.child.pid)

    def note(self, event, **fields):
        with self.journal.open("a") as file:
            print(json.dumps({"event": event, **fields}, default=str), file=file)

    async def abort(self, request_id):
        self.note("abort", id=request_id)

    def shutdown(self):
        self.child.kill()
        self.child.wait()

    async def run(self, prompt, params, request_id, **keywords):
        self.note("generate", id=request_id, prompt=prompt, params=vars(params), **keywords)
        fault = prompt.get("cache_salt")
        if fault == "refuse":
            raise ValueError("no such thing here")
        if fault == "bug":
            raise TypeError("a bug inside")
        if fault == "cancel":
            raise asyncio.CancelledError
        transfer = (params.extra_args or {}).get("kv_transfer_params")
        tokens = []
        while len(tokens) < params.max_tokens:
            tokens.append(LETTER_A + len(tokens) % 26)
            last = len(tokens) == params.max_tokens
            choice = SimpleNamespace(
                token_ids=tokens,
                logprobs=[*map(odds, tokens)],
                finish_reason="length" if last else None,
            )
            yield SimpleNamespace(
                outputs=[choice],
                finished=last,
                prompt_logprobs=[None, *map(odds, prompt["prompt_token_ids"][1:])],
                num_cached_tokens=2,
                kv_transfer_params={"got": transfer} if transfer and last else None,
            )
            self.errored |= fault == "die"
            if fault in ("stall", "die") and len(tokens) == 3:
                await asyncio.Future()


class Vllm032(Base):
    async def generate(
        self, prompt, sampling_params, request_id, *, prompt_text=None, lora_request=None,
        tokenization_kwargs=None, trace_headers=None, priority=0, data_parallel_rank=None,
        session_id=None, kv_hints=None, reasoning_ended=None, reasoning_parser_kwargs=None,
    ):  # fmt: skip
        async for output in self.run(
            prompt, sampling_params, request_id, priority=priority, session_id=session_id
        ):
            yield output


class Vllm027(Base):
    async def generate(
        self, prompt, sampling_params, request_id, *, prompt_text=None, lora_request=None,
        tokenization_kwargs=None, trace_headers=None, priority=0, data_parallel_rank=None,
        reasoning_ended=None, reasoning_parser_kwargs=None,
    ):  # fmt: skip
        async for output in self.run(prompt, sampling_params, request_id, priority=priority):
            yield output


class Vllm009(Base):
    async def generate(
        self, prompt, sampling_params, request_id, lora_request=None, trace_headers=None,
        prompt_adapter_request=None, priority=0, data_parallel_rank=None,
    ):  # fmt: skip
        async for output in self.run(prompt, sampling_params, request_id, priority=priority):
            yield output


class Proxy(Vllm027):
    """Hides an old signature, and has the other kind of `abort` and `shutdown`."""

    def generate(self, *arguments, **keywords):
        return super().generate(*arguments, **keywords)

    def abort(self, request_id):
        self.note("abort", id=request_id)

    async def shutdown(self):
        await asyncio.sleep(0.05)
        super().shutdown()


def short():
    return SimpleNamespace(generate=print, model_config=SimpleNamespace(max_model_len=64))


class Gate(Plugin):
    requires_api = (1, 0)

    @hookimpl
    def host_wrap_generate(self, generate):
        async def wrapper(request):
            if request.session_id == "banned":
                raise RequestError("this session is banned", "session_id", 403)
            async for output in generate(request):
                yield output

        return wrapper


class InWorker(Plugin):
    requires_api = (1, 0)

    @hookimpl
    def host_worker_init(self):
        pass
