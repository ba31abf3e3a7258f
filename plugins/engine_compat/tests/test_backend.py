"""The plugin in this process, with factories and engines of many shapes."""

import asyncio
import sys
from contextlib import ExitStack
from types import SimpleNamespace as Object

import pytest

from hookhost_engine_compat import EngineCompat, inputs
from hookhost_engine_compat.backend import CompatBackend
from hookhost_engine_compat.factory import bind_factory
from hookhost_engine_compat.options import CompatOptions
from hookspecs import (
    Config,
    ConfigError,
    EngineError,
    GenerateRequest,
    RequestError,
    SamplingParams,
)


def result(tokens, reason=None, **fields):
    return Object(outputs=[Object(token_ids=tokens, finish_reason=reason)], **fields)


def scripted(*steps, **attributes):
    """An engine with nothing but `generate`, which yields or raises each step."""

    async def generate(prompt, params, request_id):
        for step in steps:
            if isinstance(step, Exception):
                raise step
            yield step

    return Object(generate=generate, **attributes)


def request(**sampling):
    return GenerateRequest(
        request_id="r", prompt_token_ids=[1, 2], sampling=SamplingParams(**sampling)
    )


def started(engine, work, fail=print):
    """Await `work(backend, info)` between the start and the clean-up."""

    async def build():
        return engine

    async def main():
        backend = CompatBackend("test:engine", build, None)
        with ExitStack() as stack:
            return await work(backend, await backend.start(Object(defer=stack.callback, fail=fail)))

    return asyncio.run(asyncio.wait_for(main(), 30))


def run(engine, fail=print, **sampling):
    async def collect(backend, _):
        return [output async for output in backend.generate(request(**sampling))]

    return started(engine, collect, fail)


@pytest.fixture
def bind(monkeypatch):
    def bind(factory, **arguments):
        monkeypatch.setitem(sys.modules, "made", Object(factory=factory))
        return bind_factory("made:factory", {"model": "m", **arguments})

    return bind


@pytest.mark.parametrize(
    ("steps", "tokens"),
    [
        ([[7], [7, 7], [7, 7, 8]], [7, 7, 8]),
        ([[], [7], [7, 8], [7, 8], [7, 8, 9]], [7, 8, 9]),
        ([[7, 8, 9], [7, 8, 9]], [7, 8, 9]),
        ([[7], [8], [7, 8, 9]], [7, 8, 7, 8, 9]),
        ([[7], [7], [7]], [7, 7, 7]),
        ([[7], [7]], [7, 7]),
        ([[7], [], [8], []], [7, 8]),
    ],
)
def test_cumulative_outputs_and_deltas_give_each_token_once(steps, tokens):
    engine = scripted(*map(result, steps[:-1]), result(steps[-1], "length"))
    outputs = run(engine, max_tokens=len(tokens))
    assert [token for output in outputs for token in output.token_ids] == tokens
    assert [output.finish_reason for output in outputs][-1:] == ["length"]


def test_what_an_empty_output_says_of_the_prompt_is_kept():
    early = result([], prompt_logprobs=[None, {2: -3.0, 4: -1.0}], num_cached_tokens=1)
    first, last = run(scripted(early, result([7]), result([8], finished=True)), prompt_logprobs=1)
    [odds] = first.prompt_logprobs
    assert (odds.logprob, odds.rank, odds.top, first.cached_tokens) == (-3.0, 2, [(4, -1.0)], 1)
    assert (last.prompt_logprobs, last.cached_tokens, last.finish_reason) == (None, 0, "stop")


def vllm_error(name, cause=None, **attributes):
    error = type(name, (Exception,), attributes)("why")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "status", "field"),
    [
        (ValueError("why"), 400, None),
        (vllm_error("VLLMClientError", parameter="top_p"), 400, "top_p"),
        (vllm_error("EngineGenerateError", ValueError("why")), 400, None),
        (vllm_error("QueueOverflowError", http_status=503), 503, None),
    ],
)
def test_refusals_keep_their_meaning(error, status, field):
    with pytest.raises(RequestError, match="why") as caught:
        run(scripted(error))
    assert (caught.value.status, caught.value.field) == (status, field)


@pytest.mark.parametrize(
    ("step", "problem"),
    [(result([7]), "ended before the request had finished"), (result([7], "error"), "'error'")],
)
def test_a_broken_stream_is_an_error(step, problem):
    with pytest.raises(RuntimeError, match=problem):
        run(scripted(step))


@pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs"])
def test_logprobs_that_the_engine_lacks_are_refused(field):
    with pytest.raises(RequestError, match=f"does not give {field}"):
        run(scripted(result([7], "stop")), **{field: 0})


def test_a_sampling_field_that_is_not_passed_on_is_refused(monkeypatch):
    monkeypatch.setattr(inputs, "ENGINE_FIELDS", inputs.ENGINE_FIELDS - {"min_p"})
    assert not hasattr(inputs.engine_params(request()), "min_p")
    with pytest.raises(RequestError, match="min_p needs the built-in engine"):
        inputs.engine_params(request(min_p=0.1))


def test_a_request_can_find_the_engine_dead():
    failures = []
    with pytest.raises(EngineError):
        run(scripted(vllm_error("EngineDeadError")), failures.append)
    assert failures == ["its engine died: EngineDeadError: why"]


def test_an_idle_engines_health_is_checked():
    async def check_health():
        raise OSError("gone")

    failures = asyncio.Queue()
    engine = scripted(check_health=check_health)
    assert "OSError: gone" in started(engine, lambda *_: failures.get(), failures.put_nowait)


def test_the_engines_limits_are_read_where_it_has_them():
    async def limits(_, info):
        return info.vocab_size, info.max_model_len

    model = Object(max_model_len=64, get_vocab_size=lambda: 300)
    assert started(scripted(), limits) == (None, None)
    assert started(scripted(model_config=model), limits) == (300, 64)
    assert started(scripted(get_model_config=lambda: asyncio.sleep(0, model)), limits) == (300, 64)


def test_an_engine_without_generate_is_refused_and_shut_down():
    calls = []
    with pytest.raises(ConfigError, match="has no generate"):
        run(Object(shutdown=lambda: calls.append("shutdown")))
    assert calls == ["shutdown"]


@pytest.mark.parametrize(
    ("factory", "received"),
    [
        (lambda size: size, 3),
        (lambda model, size=1, other=2: (model, size, other), ("m", 3, 2)),
        (lambda **all: all, {"model": "m", "size": 3}),
        (lambda model, **rest: (model, rest), ("m", {"size": 3})),
        (lambda model, engine_args=None: (model, engine_args), ("m", {"size": 3})),
        (lambda engine_args: engine_args, {"model": "m", "size": 3}),
        (lambda path, settings, /: (path, settings), ("m", {"size": 3})),
    ],
)
def test_factories_get_what_they_ask_for(bind, factory, received):
    assert bind(factory, size=3)() == received


def test_a_factory_may_take_nothing_but_is_then_given_nothing(bind):
    assert bind(lambda: "engine", max_model_len=9)() == "engine"
    with pytest.raises(ConfigError, match="does not take size"):
        bind(lambda: None, size=3)
    with pytest.raises(ConfigError, match="does not take dtype; leave it out of --dtype"):
        bind(lambda model: None, dtype="float16")
    with pytest.raises(ConfigError, match="needs third"):
        bind(lambda first, second, third: None)


@pytest.mark.parametrize(
    ("options", "config", "problem"),
    [
        ({"engine": "sglang"}, {}, "neither vllm nor pkg.mod:factory"),
        ({"engine": "no_such_module:make"}, {}, "No module named 'no_such_module'"),
        ({"engine": "json:nothing"}, {}, "has no attribute 'nothing'"),
        ({"engine": "math:pi"}, {}, "is a float, not a factory"),
        ({"engine_keywords": ()}, {}, "--engine-keywords needs --engine"),
        ({"engine": "vllm", "engine_keywords": ("session",)}, {}, "not 'session'"),
        ({"engine": "vllm"}, {"ops": "native"}, "--ops is a setting of the built-in engine"),
        (
            {"engine": "vllm", "engine_args": {"dtype": "half"}},
            {"dtype": "float32"},
            "sets dtype to 'half'",
        ),
    ],
)
def test_bad_settings_are_named(options, config, problem):
    with pytest.raises((ConfigError, ValueError), match=problem):
        EngineCompat(CompatOptions(**options)).host_generate_backend(Config(**config))


def test_without_an_engine_the_built_in_one_serves():
    assert EngineCompat(CompatOptions()).host_generate_backend(Config(threads=1)) is None


def test_vllm_is_built_from_changed_flags_and_engine_args(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    config = Config(model="m", dtype="float32", enable_prefix_caching=False, port=1)
    options = CompatOptions(engine="vllm", engine_args={"enforce_eager": True})
    build = bind_factory("vllm", options.arguments_for(config))

    monkeypatch.setitem(sys.modules, "vllm.engine.arg_utils", None)
    with pytest.raises(ConfigError, match="needs vLLM in this environment"):
        build()

    engine = Object(AsyncLLM=Object(from_engine_args=dict))
    monkeypatch.setitem(sys.modules, "vllm.engine.arg_utils", Object(AsyncEngineArgs=dict))
    monkeypatch.setitem(sys.modules, "vllm.v1.engine.async_llm", engine)
    assert build() == {
        "model": "m",
        "dtype": "float32",
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "scheduling_policy": "priority",
    }
