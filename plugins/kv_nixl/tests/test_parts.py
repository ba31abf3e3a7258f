"""Leases on a fake clock, and NIXL without a server."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec import msgpack

from hookhost_kv_nixl import wire
from hookhost_kv_nixl.agents import Reader
from hookhost_kv_nixl.channel import PeerError
from hookhost_kv_nixl.holds import LONGEST_SECONDS, Holds
from hookhost_kv_nixl.options import NixlOptions
from hookhost_kv_nixl.pieces import merge, plan
from hookspecs import Lease, Shard, Strip
from hookspecs.metrics import Registry

OWNER = """
import sys, torch
from msgspec import msgpack
from hookhost_kv_nixl.agents import Owner
from hookspecs import Shard
owner = Owner({"kv": torch.arange(3000 * 64).view(3000, 64)}, {"kv": Shard(0, 1, ())})
print(msgpack.encode(owner.endpoint).hex(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def holds(fake_clock):
    return Holds(30, [None], lambda: "weights", fake_clock, Registry("host"))


def claim(holds, token="t"):
    return holds.answer(wire.Claim(holds.engine_id, token, b"prompt", "weights"))


def test_a_read_of_a_lease_that_ended_meanwhile_is_not_confirmed(holds, fake_clock):
    done = holds.add("t", "cmpl-7", b"prompt", Lease(1, 0, 5, {}))
    confirm = wire.Confirm(holds.engine_id, "t", claim(holds).hold)
    fake_clock.advance(29)
    holds.expire()
    assert (holds.answer(confirm), done.done()) == (wire.Confirmed(), False)
    fake_clock.advance(1)
    holds.expire()
    holds.add("t", "cmpl-7", b"prompt", Lease(2, 0, 5, {}))
    assert (type(holds.answer(confirm)), done.done()) == (wire.Denial, True)


def test_heartbeats_do_not_renew_for_ever(holds, fake_clock):
    done = holds.add("t", "cmpl-7", b"prompt", Lease(1, 0, 5, {}))
    while not done.done():
        fake_clock.advance(10)
        holds.answer(wire.Renew(["t", "unknown"]))
        holds.expire()
    assert fake_clock() == LONGEST_SECONDS
    assert holds.answer(wire.Release("t", b"prompt")) is None


def test_an_expired_lease_is_logged_once_with_its_request(holds, fake_clock, caplog):
    for id, token in enumerate(["t", "t", "released"]):
        holds.add(token, f"cmpl-{token}", b"prompt", Lease(id, 0, 5, {}))
    holds.answer(wire.Release("released", b"prompt"))
    for _ in range(3):
        fake_clock.advance(20)
        holds.expire()
    [line] = caplog.messages
    assert "request cmpl-t expired after 40 s" in line


def test_one_choice_s_release_leaves_the_hold_that_another_reads(holds):
    first, second = (holds.add("t", "cmpl-7", b"prompt", Lease(id, 0, 5, {})) for id in (1, 2))
    assert claim(holds).hold == claim(holds).hold == 1
    holds.answer(wire.Release("t", b"prompt"))
    assert (first.done(), second.done()) == (False, True)


@pytest.mark.parametrize("text", ["5600", "host", "a:0", "a:70000", "0.0.0.0:5600", "a b:1", ""])
def test_a_bad_address_is_refused(text):
    with pytest.raises(ValueError, match="--nixl-side-channel"):
        NixlOptions(nixl_side_channel=text)


def test_only_neighbours_on_both_sides_merge():
    pieces = np.array([(10, 110, 10), (0, 100, 10), (20, 130, 10), (40, 140, 10)])
    assert merge(pieces).tolist() == [[0, 100, 20], [20, 130, 10], [40, 140, 10]]


def server_of(world_size, total):
    """Each rank's region, and its three blocks. A block is two rows of six heads, and padding."""
    whole = np.arange(1, 37, dtype=np.uint8).reshape(3, 2, total, -1)
    width = whole.shape[3]
    for rank in range(world_size):
        shard = Shard(rank * total // world_size, total, (Strip(1, 2, width + 1, width),))
        blocks = np.pad(whole[:, :, shard.number], [(0, 0), (0, 0), (1, 0)]).reshape(3, -1)
        yield wire.Region(0, blocks.shape[1], None, shard), blocks


SIZES = [(1, 1), (2, 1), (2, 2), (3, 3), (4, 2), (6, 6)]


@pytest.mark.parametrize("theirs", SIZES)
def test_each_rank_reads_exactly_its_own_heads(theirs):
    regions, caches = zip(*server_of(*theirs), strict=True)
    for ours in SIZES:
        for rank, (here, expected) in enumerate(server_of(*ours)):
            cache = np.zeros(expected.size, np.uint8)
            for source, pieces in plan(rank, here, regions, [(0, 2), (2, 1)]):
                assert source == rank or ours != theirs
                for to, start, size in merge(pieces):
                    cache[to : to + size] += caches[source].flat[start : start + size]
            assert cache.tolist() == [*expected[2], *0 * expected[0], *expected[1]]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Shard(0, 1, ()), Shard(0, 2, ())),
        (Shard(0, 1, [Strip(0, 1, 8, 8)]), Shard(0, 2, [Strip(0, 1, 8, 8)])),
    ],
    ids=["no strips", "whole blocks that are taken for halves"],
)
def test_a_layout_that_does_not_add_up_is_refused(ours, theirs):
    here, there = (wire.Region(0, 8, None, shard) for shard in (ours, theirs))
    with pytest.raises(PeerError, match="the same --tensor-parallel-size"):
        next(plan(0, here, [there], [(0, 0)]))


@pytest.mark.parametrize("transport", ["all", "tcp"])
def test_a_read_of_over_1024_descriptors_lands_in_place(monkeypatch, transport):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", transport)
    command = [sys.executable, "-c", OWNER]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=os.environ) as owner:
        remote = msgpack.decode(bytes.fromhex(owner.stdout.readline()), type=wire.Endpoint)
        order = random.Random(0).sample(range(3000), 2500)
        for threads in 0, 4:
            cache = torch.zeros(2500, 64, dtype=torch.int64)
            reader = Reader({"kv": cache}, {"kv": Shard(0, 1, ())}, threads)
            here, there = reader.regions["kv"].address, remote.regions["kv"].address
            pieces = merge(
                np.array([(here + 512 * i, there + 512 * j, 512) for i, j in enumerate(order)])
            )
            assert len(pieces) > 2400
            reader.read("peer", remote, pieces)
            assert torch.equal(cache, torch.arange(3000 * 64).view(3000, 64)[order])
        owner.kill()
