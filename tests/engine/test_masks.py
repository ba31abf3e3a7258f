"""A constraint's masks are computed off the step loop, within a budget."""

import threading
from collections import Counter

import pytest

from hookspecs import RequestError, StructuredOutputs
from hookspecs.testing import wait_until
from host.engine.structured import compiler, constraints, trial
from host.engine.structured.grammar import to_lark
from host.frontend.tokenizer import Tokenizer
from nuisances import optional_properties
from support import Engine, request
from support.rig import Rig

PATIENCE = 20


class Costly:
    """A constraint that allows anything. Each mask takes `seconds`, once `gate` is open."""

    mask = None

    def __init__(self, rig, seconds=0.0, log=None):
        self.rig, self.seconds, self.log = rig, seconds, [] if log is None else log
        self.gate = threading.Event()
        self.gate.set()

    def take(self, token, is_stop):
        self.log.append(self)
        assert self.gate.wait(PATIENCE), "the step loop waited for this mask"
        self.rig.cpu[threading.get_ident()] += self.seconds
        return False


@pytest.fixture
def rig():
    rig = Rig(blocks=2048, max_num_seqs=16)
    rig.cpu = Counter()
    rig.core.masks.cpu_time = lambda: rig.cpu[threading.get_ident()]
    return rig


def add(rig, constraint, call="", max_tokens=5):
    rig.outputs.append([])
    ticket = len(rig.outputs) - 1
    rig.core.add(ticket, request([1], call_id=call, max_tokens=max_tokens), constraint)
    return ticket


def finish(rig):
    while rig.core.num_active:
        rig.step()


def test_a_request_whose_mask_is_late_waits_alone(rig):
    (late := Costly(rig)).gate.clear()
    waiting, other = add(rig, late), rig.add([1], max_tokens=5)
    for _ in range(5):
        rig.step()
    assert (len(rig.outputs[waiting]), len(rig.outputs[other])) == (0, 5)
    late.gate.set()
    finish(rig)
    assert rig.outputs[waiting] == rig.outputs[other]


def test_a_request_may_leave_while_its_mask_is_computed(rig):
    (late := Costly(rig)).gate.clear()
    ticket = add(rig, late)
    rig.step()
    rig.core.abort(ticket)
    late.gate.set()
    other = add(rig, Costly(rig))
    finish(rig)
    assert (rig.outputs[ticket], len(rig.outputs[other]), rig.core.cache.usage) == ([], 5, 0)


def test_the_choices_of_a_call_share_one_budget(rig):
    choices = [add(rig, Costly(rig, 1), "call") for _ in range(4)]
    finish(rig)
    assert all("have used up their 5 s" in str(rig.outputs[ticket][-1]) for ticket in choices)
    assert 6 <= sum(rig.cpu.values()) <= 7


def test_each_token_adds_to_the_budget(rig, monkeypatch):
    monkeypatch.setattr("host.engine.masks.BUDGET_SECONDS", 0.01)
    ticket = add(rig, Costly(rig, 0.009), max_tokens=20)
    finish(rig)
    assert rig.outputs[ticket][-1].finish_reason == "length"


def test_a_call_s_many_masks_take_turns_with_another_s(rig):
    log = []
    (first := Costly(rig, log=log)).gate.clear()
    for constraint in first, *(Costly(rig, log=log) for _ in range(9)):
        add(rig, constraint, "many", max_tokens=1)
    rig.step()
    add(rig, single := Costly(rig, log=log), max_tokens=1)
    rig.step()
    first.gate.set()
    finish(rig)
    assert log.index(single) <= 2


def test_the_first_constraint_finds_the_vocabulary_read(tiny_checkpoint, monkeypatch):
    grammars = constraints.Grammars(Tokenizer(tiny_checkpoint()).vocabulary())
    monkeypatch.delattr(constraints, "LLTokenizer")
    assert not grammars.start('start: "a"').mask.complete


@pytest.fixture
def compile_(tiny_checkpoint):
    """The error that a schema gets, or None."""
    answers = []
    waiting = compiler.Compiler(Rig().core, lambda _, error: answers.append([error]))
    waiting.grammars = constraints.Grammars(Tokenizer(tiny_checkpoint()).vocabulary())

    def compile_(schema):
        constraint = StructuredOutputs(grammar=to_lark(StructuredOutputs(json=schema)))
        waiting.add(0, request([1], max_tokens=1, structured_outputs=constraint))
        wait_until(lambda: waiting.update() or answers)
        return answers.pop()[0]

    return compile_


def test_a_schema_that_compiles_too_slowly_is_refused(compile_, monkeypatch):
    monkeypatch.setattr(compiler, "QUICK_SECONDS", 0.1)
    monkeypatch.setattr(compiler, "SLOW_SECONDS", 0.3)
    error = compile_(optional_properties(15_000))
    assert isinstance(error, RequestError) and "takes too long to compile" in str(error)


def test_a_failure_of_the_machine_is_not_remembered(compile_, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trial.sys, "executable", "/no/such/python")
        assert compile_({"const": 1}).status == 503
    assert compile_({"const": 1}) is None


def test_a_logit_bias_is_read_once_and_not_at_every_step(tiny_checkpoint):
    class Watched(dict):
        reads = 0

        def values(self):
            self.reads += 1
            return super().values()

    bias = Watched({5: 100.0})
    [outputs] = Engine(tiny_checkpoint()).run(request([1], max_tokens=9, logit_bias=bias))
    assert ([one.token_ids for one in outputs], bias.reads) == ([[5]] * 9, 1)
