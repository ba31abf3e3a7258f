"""Malformed frames on the engine's socket, in both directions."""

import asyncio
import itertools
import math
import tempfile
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import zmq
import zmq.asyncio
from hypothesis import example, given, settings
from msgspec import msgpack

from hookspecs import Config, EngineError, GenerateOutput, StructuredOutputs, TokenLogprobs
from host.plugins.settings import build_settings
from host.runtime import messages
from host.runtime.client import EngineClient
from host.runtime.frames import FrameReader
from host.runtime.launcher import Launcher
from host.runtime.messages import Abort, Add, Call, CallWorkers, Outputs, Pause, Refusal, Reply
from host.worker.orders import Invoke
from support import request
from support.frames import AWKWARD, damaged, decoded
from support.rig import Rig

CONTEXT = 64
PATIENCE_MS = 30_000
ORDINARY = request([5, 6, 7], max_tokens=3, seed=1)
RICH = request(
    [5, 6], max_tokens=2, min_tokens=1, logit_bias={3: 1}, stop_token_ids=[4], logprobs=1
)
TO_ENGINE = damaged(
    Add(1, RICH),
    Add(2, request([8], max_tokens=0, prompt_logprobs=1, session_id="s")),
    Add(6, request([8], max_tokens=2, structured_outputs=StructuredOutputs(grammar="?"))),
    Abort(1),
    messages.Park(1),
    messages.Unpark(1),
    Call(3, "end_session", {"session_id": "s"}),
    CallWorkers(4, Invoke("unknown", {"x": 1}, 1.0), True),
    Pause(5, "keep"),
)


class Peer:
    """Stands in the API process's place, before a real engine."""

    def __init__(self, socket, address):
        self.socket, self.address = socket, address
        self.tickets = itertools.count(10**6)
        self.vocab_size = self.receive().vocab_size
        self.expected = self.generate()

    def send(self, *several):
        for message in several:
            self.socket.send(msgpack.encode(message))

    def receive(self):
        assert self.socket.poll(PATIENCE_MS), "the engine is silent"
        return msgpack.decode(self.socket.recv(), type=messages.FromEngine)

    def outcome(self, ticket):
        """A request's tokens, or a reply, or a refusal."""
        tokens = []
        while True:
            match self.receive():
                case Outputs(outputs) if ticket in outputs:
                    tokens += outputs[ticket].token_ids
                    if outputs[ticket].finish_reason:
                        return tokens
                case Reply() | Refusal() as answer if answer.ticket == ticket:
                    return answer

    def generate(self):
        self.send(Call(0, "resume", {}), Add(ticket := next(self.tickets), ORDINARY))
        return self.outcome(ticket)


@pytest.fixture(scope="module")
def peer(tiny_checkpoint):
    options = {"model": str(tiny_checkpoint()), "threads": 1, "max_model_len": CONTEXT}
    with (
        closing(Launcher(build_settings(options, []))) as launcher,
        zmq.Context.instance().socket(zmq.PAIR) as socket,
    ):
        socket.linger, socket.sndtimeo = 0, PATIENCE_MS
        socket.connect(address := f"ipc://{launcher.runtime_dir / messages.ENGINE_SOCKET}")
        yield Peer(socket, address)


@settings(max_examples=150)
@given(frames=TO_ENGINE)
@example(frames=AWKWARD)
@pytest.mark.slow
def test_the_engine_serves_on_after_any_frames(peer, frames):
    peer.socket.send_multipart(frames)
    assert peer.generate() == peer.expected


def test_senseless_messages_are_refused_to_their_sender(peer):
    outside = peer.vocab_size
    requests = [
        request([], max_tokens=1),
        request([5], max_tokens=CONTEXT),
        request([-1], max_tokens=1),
        request([outside], max_tokens=1),
        request([5], max_tokens=1, logit_bias={outside: 1}),
        request([5], max_tokens=1, min_tokens=1, stop_token_ids=[outside]),
        request([5], max_tokens=1, min_tokens=1, stop_token_ids=list(range(outside))),
        request([5], max_tokens=1, temperature=math.nan),
    ]
    for message in [
        *(Add(next(peer.tickets), one) for one in requests),
        Call(next(peer.tickets), "unknown", {}),
        Call(next(peer.tickets), "resume", {"unknown": 1}),
        CallWorkers(next(peer.tickets), Invoke("unknown", {}, 1), False),
        Pause(next(peer.tickets), "unknown"),
    ]:
        peer.send(Abort(message.ticket), message)
        assert peer.outcome(message.ticket).status == 500, message
    peer.send(Add(ticket := next(peer.tickets), request([5], max_tokens=None)))
    assert len(peer.outcome(ticket)) == CONTEXT - 1
    assert peer.generate() == peer.expected


def test_a_repeated_ticket_leaves_the_first_request_whole(peer):
    ticket = next(peer.tickets)
    peer.send(Pause(0, "wait"), Add(ticket, ORDINARY), Add(ticket, RICH), Call(0, "resume", {}))
    assert peer.outcome(ticket) == peer.expected


@pytest.mark.parametrize("kind", [zmq.PAIR, zmq.DEALER])
def test_a_second_peer_takes_no_output(peer, kind):
    with (
        zmq.Context.instance().socket(kind) as second,
        second.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED) as met,
    ):
        second.linger = 0
        second.connect(peer.address)
        assert met.poll(PATIENCE_MS)
        assert [peer.generate() for _ in range(5)] == [peer.expected] * 5
        assert not second.poll(0)
        second.disable_monitor()


def test_a_flood_leaves_a_short_log(caplog):
    reader = FrameReader(Rig().core, messages.Ready(Config(max_model_len=CONTEXT), 9, "", ""))
    for seconds in -1, math.nan:
        frame = msgpack.encode(CallWorkers(1, Invoke("a", {}, seconds), False))
        assert "timeout" in reader.read(frame).message
    for _ in range(1000):
        reader.read(AWKWARD[3])
    assert len(caplog.messages) == 10
    assert max(map(len, caplog.messages)) < 300


BYSTANDER = 10**6
LAST = GenerateOutput(token_ids=[7], finish_reason="stop", logprobs=[TokenLogprobs(-1, 1)])
FROM_ENGINE = damaged(
    Outputs({0: LAST}),
    Outputs({99: LAST}),
    Reply(0, {"a": [1]}),
    Refusal(0, "no", None, 400),
    messages.Ready(Config(), 9, "", ""),
)


async def call_after(frames):
    """The reply that a client gets from an engine that first sends these, while a call is open."""
    with tempfile.TemporaryDirectory() as folder, zmq.asyncio.Context() as context:
        process = SimpleNamespace(runtime_dir=Path(folder), ended=Future())
        with context.socket(zmq.PAIR) as engine:
            engine.linger = 0
            engine.bind(f"ipc://{folder}/{messages.ENGINE_SOCKET}")
            with closing(EngineClient(process)) as client:
                client._tickets = itertools.count(BYSTANDER)
                call = asyncio.create_task(client.call("any"))
                async with asyncio.timeout(PATIENCE_MS / 1000):
                    await engine.recv()
                    await engine.send_multipart(frames)
                    await engine.send(msgpack.encode(Reply(BYSTANDER, "answer")))
                    [answer] = await asyncio.gather(call, return_exceptions=True)
                return answer, client.failure


@given(frames=FROM_ENGINE)
@example(frames=[b"\x93\xa5Reply\x00" + b"\x91" * 100_000])
@example(frames=[AWKWARD[3]])
@example(frames=[msgpack.encode(Refusal(0, "no", None, 200))])
def test_an_engine_that_sends_a_malformed_frame_has_failed_and_nobody_waits(frames):
    answer, failure = asyncio.run(call_after(frames))
    sent = [decoded(frame, messages.FromEngine) for frame in frames]
    if None in sent:
        assert failure.startswith("it sent a malformed message") and len(failure) < 300
    else:
        assert failure is None
    assert isinstance(answer, EngineError) if failure else answer == "answer"
