"""Malformed frames on kv_nixl's side channel, in both directions."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq
from hypothesis import example, given
from msgspec import msgpack

from hookhost_kv_nixl import channel, wire
from hookhost_kv_nixl.holds import Holds
from hookhost_kv_nixl.options import Address
from hookspecs import Lease
from hookspecs.metrics import Registry
from hookspecs.testing import FakeClock, free_port
from support.frames import AWKWARD, LONG_WORD, damaged, decoded

PATIENCE_SECONDS = 30
ENDPOINT = wire.Endpoint("agent", b"", {"kv": wire.Region(64, 8, None)})
GRANT = wire.Grant(1, {"kv": [3]}, [ENDPOINT])
CONFIRM = wire.Confirm("engine", "other", 2)


@pytest.fixture(scope="module")
def address():
    holds = Holds(30, [ENDPOINT], lambda: "weights", FakeClock(), Registry("host"))
    holds.engine_id = "engine"
    holds.add("bystander", b"prompt", Lease(1, 0, 5, GRANT.block_ids))
    holds.add("other", b"prompt", Lease(2, 0, 5, {}))
    channel.listen(address := Address("127.0.0.1", free_port()), holds.answer, holds.expire)
    return address


@given(
    frames=damaged(
        wire.Claim("engine", "other", b"prompt", "weights", 1),
        CONFIRM,
        wire.Renew(["other", "unknown"]),
        wire.Release("unknown", None),
        GRANT,
    )
)
@example(frames=AWKWARD[2:3])
@example(frames=AWKWARD)
def test_a_lease_is_still_granted_after_any_frames(address, frames):
    with zmq.Context.instance().socket(zmq.DEALER) as peer:
        peer.linger, peer.rcvtimeo = 0, 1000 * PATIENCE_SECONDS
        peer.connect(f"tcp://{address}")
        peer.send_multipart(frames)
        peer.send(msgpack.encode(wire.Claim("engine", "bystander", b"prompt", "weights", 1)))
        while (answer := peer.recv()) != msgpack.encode(GRANT):
            assert len(answer) < 300


@given(frames=damaged(wire.Confirmed(), wire.Denial("no"), GRANT))
@example(frames=[msgpack.encode(GRANT)])
@example(frames=[msgpack.encode(wire.Denial(LONG_WORD))])
@example(frames=AWKWARD[2:3])
def test_only_a_confirmation_confirms_a_read(frames):
    with zmq.Context.instance().socket(zmq.ROUTER) as peer, ThreadPoolExecutor(1) as pool:
        peer.linger, peer.rcvtimeo = 0, 1000 * PATIENCE_SECONDS
        address = Address("127.0.0.1", peer.bind_to_random_port("tcp://127.0.0.1"))
        with channel.Conversation(address, PATIENCE_SECONDS) as conversation:
            asked = pool.submit(conversation.ask, CONFIRM, wire.Confirmed)
            peer.send_multipart([peer.recv_multipart()[0], *frames])
            error = asked.exception()
    if decoded(frames[-1], wire.Answer) == wire.Confirmed():
        assert error is None
    else:
        assert isinstance(error, channel.PeerError) and len(str(error)) < 300
