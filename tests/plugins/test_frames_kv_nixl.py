"""Malformed frames on kv_nixl's side channel, in both directions."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq
from hypothesis import example, given
from msgspec import defstruct, msgpack

from hookhost_kv_nixl import channel, wire
from hookhost_kv_nixl.holds import Holds
from hookhost_kv_nixl.options import Address
from hookspecs import Lease, Shard, Strip
from hookspecs.metrics import Registry
from hookspecs.testing import FakeClock, free_port
from support.frames import AWKWARD, LONG_WORD, damaged, decoded

PATIENCE_SECONDS = 30
ENDPOINT = wire.Endpoint(
    "agent", b"", {"kv": wire.Region(64, 8, None, Shard(0, 1, [Strip(0, 1, 8, 8)]))}
)
GRANT = wire.Grant(1, {"kv": [3]}, [ENDPOINT])
CONFIRM = wire.Confirm("engine", "other", 2)


@pytest.fixture(scope="module")
def address():
    holds = Holds(30, [ENDPOINT], lambda: "weights", FakeClock(), Registry("host"))
    holds.engine_id = "engine"
    holds.add("bystander", "request 1", b"prompt", Lease(1, 0, 5, GRANT.block_ids))
    holds.add("other", "request 2", b"prompt", Lease(2, 0, 5, {}))
    channel.listen(address := Address("127.0.0.1", free_port()), holds.answer, holds.expire)
    return address


@given(
    frames=damaged(
        wire.Claim("engine", "other", b"prompt", "weights"),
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
        peer.send(msgpack.encode(wire.Claim("engine", "bystander", b"prompt", "weights")))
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


def test_a_claim_of_release_8ac5cd0_and_one_of_today_are_not_mistaken_for_each_other(address):
    """That release copies blocks whatever their layout, and one family's has changed since."""
    fields = {"engine_id": "engine", "token": "bystander", "prompt": b"prompt"}
    fields |= {"fingerprint": "weights", "ranks": 1}
    Old = defstruct("Claim", [(name, type(one)) for name, one in fields.items()], tag=True)
    with (
        channel.Conversation(address, PATIENCE_SECONDS) as conversation,
        pytest.raises(channel.PeerError, match="runs another version of this plugin"),
    ):
        conversation.ask(Old(**fields), wire.Grant)
    with pytest.raises(ValueError, match="missing"):
        msgpack.decode(msgpack.encode(wire.Claim("engine", "t", b"prompt", "weights")), type=Old)
