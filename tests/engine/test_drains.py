"""A drain waits for requests, but neither for their readers nor for a caller that has left."""

from host.engine import parking
from host.runtime.pause import Pauser
from support.rig import Rig


def begin(tokens=20):
    """A parked request, a drain that waits for it, and a request that waits for the drain."""
    rig, done = Rig(), []
    pauser = Pauser(rig.core)
    rig.add([1], max_tokens=tokens)
    rig.step()
    rig.core.park(0)
    pauser.when_drained(7, lambda: done.append(len(rig.outputs[1])))
    rig.add([2])
    return rig, pauser, done


def run(rig, pauser, steps=50):
    for _ in range(steps):
        pauser.update()
        rig.step()


def test_a_slow_reader_s_request_runs_to_its_end_first():
    rig, pauser, done = begin()
    run(rig, pauser)
    assert (done, len(rig.outputs[0]), len(rig.outputs[1])) == ([0], 20, 1)


def test_a_slow_reader_s_request_is_aborted_once_its_output_is_too_large(monkeypatch):
    monkeypatch.setattr(parking, "DRAIN_ALLOWANCE", 5 * parking.OUTPUT_SIZE)
    rig, pauser, done = begin()
    run(rig, pauser)
    assert (done, rig.outputs[0][-1].finish_reason) == ([0], "abort")
    assert len(rig.outputs[0]) < 10


def test_a_drain_that_is_withdrawn_lets_requests_in_and_parks_the_slow_again():
    rig, pauser, done = begin()
    run(rig, pauser, 2)
    pauser.withdraw(7)
    run(rig, pauser)
    assert (done, len(rig.outputs[0]), len(rig.outputs[1])) == ([], 3, 1)
