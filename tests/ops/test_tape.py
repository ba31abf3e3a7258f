"""Replayed steps. That they give the model's own bits is in test_invariance.py."""

import pytest
import torch

from host.ops import select_ops
from support import Engine, random_prompt, request


@pytest.fixture
def ops():
    return select_ops("native", 3)


@pytest.fixture
def layer(ops):
    layer = ops.linear(200, [200], torch.float32)
    layer.load(0, torch.randn(200, 200) / 14)
    return layer


def test_a_replay_reads_the_present_inputs_and_weights_without_its_python(ops, layer):
    ids, runs = torch.zeros(3, dtype=torch.int32), []

    def step():
        runs.append(None)
        hidden = layer.rows(ids)
        for _ in range(4):
            layer.add_to(hidden, layer(layer(hidden)))
        return layer(hidden)

    replay = ops.capture(step)
    for turn in range(200):
        ids.random_(200)
        if turn == 100:
            layer.load(0, torch.randn(200, 200) / 14)
        assert torch.equal(replay(), step())
    assert len(runs) == 201

    ids[1] = 5000
    with pytest.raises(ValueError, match="out of bounds"):
        replay()


@pytest.mark.parametrize("extra", ["torch", "a view", "another kernel", "a value"])
def test_a_step_that_does_more_than_a_tape_can_is_run_each_time(ops, layer, extra):
    x, out = torch.zeros(2, 200), torch.zeros(2, 200)
    step = {
        "torch": lambda: layer(x) + 1,
        "a view": lambda: layer(layer(layer(x)[:1])),
        "another kernel": lambda: ops.kernels.log_softmax(out, layer(x)) or out,
        "a value": lambda: layer(x) if x.any() else out,
    }[extra]
    replay = ops.capture(step)
    for _ in range(3):
        found = replay().clone()
        assert torch.equal(found, step())
        x.normal_()


def test_a_dense_models_decodes_are_replayed(tiny_checkpoint, monkeypatch):
    engine, passes = Engine(tiny_checkpoint()), []
    model = type(engine.worker.runner._model)
    forward = model.forward
    monkeypatch.setattr(model, "forward", lambda *args: passes.append(None) or forward(*args))
    engine.run(*(request(random_prompt(5, n), max_tokens=20) for n in range(3)))
    assert len(passes) == 2  # The prefill, and the recording.
