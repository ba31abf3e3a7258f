"""Leases on a fake clock, and NIXL without a server."""

import os
import random
import subprocess
import sys

import pytest
import torch
from msgspec import msgpack

from hookhost_kv_nixl import wire
from hookhost_kv_nixl.agents import Piece, Reader, merge
from hookhost_kv_nixl.holds import LONGEST_SECONDS, Holds
from hookhost_kv_nixl.options import NixlOptions
from hookspecs import Lease
from hookspecs.metrics import Registry

OWNER = """
import sys, torch
from msgspec import msgpack
from hookhost_kv_nixl.agents import Owner
owner = Owner({"kv": torch.arange(3000 * 64).view(3000, 64)})
print(msgpack.encode(owner.endpoint).hex(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def holds(fake_clock):
    return Holds(30, [None], lambda: "weights", fake_clock, Registry("host"))


def claim(holds, token="t"):
    return holds.answer(wire.Claim(holds.engine_id, token, b"prompt", "weights", 1))


def test_a_read_of_a_lease_that_ended_meanwhile_is_not_confirmed(holds, fake_clock):
    done = holds.add("t", b"prompt", Lease(1, 0, 5, {}))
    confirm = wire.Confirm(holds.engine_id, "t", claim(holds).hold)
    fake_clock.advance(29)
    holds.expire()
    assert (holds.answer(confirm), done.done()) == (wire.Confirmed(), False)
    fake_clock.advance(1)
    holds.expire()
    holds.add("t", b"prompt", Lease(2, 0, 5, {}))
    assert (type(holds.answer(confirm)), done.done()) == (wire.Denial, True)


def test_heartbeats_do_not_renew_for_ever(holds, fake_clock):
    done = holds.add("t", b"prompt", Lease(1, 0, 5, {}))
    while not done.done():
        fake_clock.advance(10)
        holds.answer(wire.Renew(["t", "unknown"]))
        holds.expire()
    assert fake_clock() == LONGEST_SECONDS
    assert holds.answer(wire.Release("t", b"prompt")) is None


def test_one_choice_s_release_leaves_the_hold_that_another_reads(holds):
    first, second = (holds.add("t", b"prompt", Lease(id, 0, 5, {})) for id in (1, 2))
    assert claim(holds).hold == claim(holds).hold == 1
    holds.answer(wire.Release("t", b"prompt"))
    assert (first.done(), second.done()) == (False, True)


@pytest.mark.parametrize("text", ["5600", "host", "a:0", "a:70000", "0.0.0.0:5600", "a b:1", ""])
def test_a_bad_address_is_refused(text):
    with pytest.raises(ValueError, match="--nixl-side-channel"):
        NixlOptions(nixl_side_channel=text)


def test_only_neighbours_on_both_sides_merge():
    pieces = [Piece(10, 110, 10), Piece(0, 100, 10), Piece(20, 130, 10), Piece(40, 140, 10)]
    assert merge(pieces) == [Piece(0, 100, 20), Piece(20, 130, 10), Piece(40, 140, 10)]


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
            reader = Reader({"kv": cache}, threads)
            here, there = reader.regions["kv"].address, remote.regions["kv"].address
            pieces = merge(
                [Piece(here + 512 * i, there + 512 * j, 512) for i, j in enumerate(order)]
            )
            assert len(pieces) > 2400
            reader.read("peer", remote, pieces)
            assert torch.equal(cache, torch.arange(3000 * 64).view(3000, 64)[order])
        owner.kill()
