"""`hookspecs.compat`, against callables that really reject what they do not declare."""

import functools
import inspect

import pytest

from hookspecs.compat import GenerateAdapter

OFFERED = {"session_id": "s", "priority": 3}


def new(prompt, *, priority=0, session_id=None):
    return {"priority": priority, "session_id": session_id}


def old(prompt, priority=0):
    return {"priority": priority}


def positional_only(prompt, priority=0, /, *session_id):
    return {"priority": priority}


def proxy(*arguments, **keywords):
    return old(*arguments, **keywords)


def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


@functools.wraps(new)
def narrower(prompt, priority=0):
    return new(prompt, priority=priority)


@functools.wraps(old)
def wider(prompt, session_id=None, **keywords):
    return {**old(prompt, **keywords), "session_id": session_id}


class Engine:
    def old(self, prompt, priority=0):
        return old(prompt, priority)

    def new(self, prompt, *, priority=0, session_id=None):
        return new(prompt, priority=priority, session_id=session_id)

    decorated_old = __call__ = decorated(old)


class Uninspectable:
    @property
    def __signature__(self):
        raise ValueError("no signature")

    def __call__(self, prompt, **keywords):
        return keywords


@pytest.mark.parametrize(
    ("generate", "received"),
    [
        (new, OFFERED),
        (old, {"priority": 3}),
        (positional_only, {"priority": 0}),
        (lambda prompt, **keywords: keywords, OFFERED),
        (Engine().new, OFFERED),
        (Engine().old, {"priority": 3}),
        (Engine().decorated_old, {"priority": 3}),
        (Engine(), {"priority": 3}),
        (functools.partial(Engine.new, Engine()), OFFERED),
        (functools.partial(Engine.old, Engine()), {"priority": 3}),
        (functools.partial(new, priority=9), OFFERED),
        (functools.partial(decorated(old)), {"priority": 3}),
        (decorated(decorated(new)), OFFERED),
        (decorated(decorated(old)), {"priority": 3}),
        (functools.cache(old), {"priority": 3}),
        (narrower, {"priority": 3, "session_id": None}),
        (wider, OFFERED),
        (Uninspectable(), {}),
    ],
)
def test_keywords_go_only_where_they_are_accepted(generate, received):
    assert GenerateAdapter(generate)("prompt", **OFFERED) == received


def test_a_builtin_without_a_signature_gets_no_keywords():
    assert GenerateAdapter(max)([1, 2], **OFFERED) == 2


def test_a_keyword_of_a_later_version_needs_no_change():
    assert GenerateAdapter(lambda prompt, hints=None: hints)("p", hints=[1], later=2) == [1]


def test_none_leaves_the_engine_its_default():
    assert GenerateAdapter(proxy)("p", priority=None, session_id=None) == {"priority": 0}


def test_the_override_wins_over_the_signature():
    with pytest.raises(TypeError, match="session_id"):
        GenerateAdapter(proxy)("p", **OFFERED)
    assert GenerateAdapter(proxy, ["priority"])("p", **OFFERED) == {"priority": 3}
    assert GenerateAdapter(proxy, [])("p", **OFFERED) == {"priority": 0}
    assert GenerateAdapter(Uninspectable(), ["session_id"])("p", **OFFERED) == {"session_id": "s"}


def test_a_type_error_from_inside_is_not_retried():
    calls = []

    def generate(prompt, session_id=None):
        calls.append(session_id)
        raise TypeError("got an unexpected keyword argument 'session_id'")

    adapter = GenerateAdapter(generate)
    for _ in range(2):
        with pytest.raises(TypeError, match="unexpected keyword"):
            adapter("p", session_id="s")
    assert calls == ["s", "s"]


def test_each_dropped_keyword_is_logged_once_and_without_its_value(caplog):
    adapter = GenerateAdapter(lambda prompt: None)
    adapter("p", session_id=None)
    assert not caplog.messages
    for _ in range(3):
        adapter("p", session_id="secret\nERROR forged")
        adapter("p", **OFFERED)
    first, second = caplog.messages
    assert "session_id" in first and "priority" in second
    assert "secret" not in caplog.text


def test_the_signature_is_read_once(monkeypatch):
    adapter = GenerateAdapter(old)
    with monkeypatch.context() as patch:
        patch.delattr(inspect, "signature")
        received = adapter("p", **OFFERED)
    assert received == {"priority": 3}


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="must be callable"):
        GenerateAdapter(None)
    with pytest.raises(TypeError, match="collection of names"):
        GenerateAdapter(old, "priority")
