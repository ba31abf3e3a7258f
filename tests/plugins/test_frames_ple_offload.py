"""Malformed frames at ple_offload's door, and on both ends of a rank's link."""

import itertools
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import zmq
from hypothesis import assume, example, given, settings
from msgspec import msgpack
from msgspec.structs import replace
from safetensors.torch import save_file

from hookhost_ple_offload import wire
from hookhost_ple_offload.options import PleOptions
from hookhost_ple_offload.provider import Provider, Rank
from hookhost_ple_offload.server import TableServer
from hookhost_ple_offload.sources import Piece, Source, locate
from hookspecs import ConfigError, EngineError, TableSpec
from hookspecs.testing import FakeWorker, wait_until
from support.frames import AWKWARD, damaged, decoded

PATIENCE_SECONDS = 30
ROWS = torch.arange(80.0).view(10, 8)
IDS = torch.tensor([7, 2])
ATTACH = wire.Attach(Source("table", "F32", 32, (Piece("", 0, 10, ()),)), 0, "", "", 4)


class Scene:
    """A table server on a thread, and a rank that uses it throughout."""

    def __init__(self, folder, worker):
        self.folder, self.door, self.numbers = folder, folder / "door", itertools.count()
        save_file({"table": ROWS}, file := folder / "model.safetensors")
        shape = {"rows": 10, "width": 8, "dtype": torch.float32, "max_rows_per_step": 4}
        self.table = TableSpec(name="table", tensors=[(file, "table")], **shape)
        self.source = locate(self.table.tensors)
        server = TableServer(wire.Setup(str(self.door), "ram", 0, None), loads_on_demand=False)
        server.load(self.source)
        threading.Thread(target=server.run, daemon=True).start()
        wait_until(self.door.exists)
        self.rank = rank_of(worker, self.door)
        self.bystander = Provider(self.rank, self.table)
        (folder / "buffer").write_bytes(bytes(wire.buffer_bytes(4, 32)))

    @contextmanager
    def link(self):
        """A rank's socket, and the `Attach` that names it."""
        address = self.folder / str(next(self.numbers))
        with open_socket(zmq.PAIR) as link:
            link.bind(f"ipc://{address}")
            yield link, wire.Attach(self.source, 0, str(address), str(self.folder / "buffer"), 4)

    def confined(self, frame, attach):
        """An `Attach` makes the server open what it names, which must be this test's own."""
        if not (sent := decoded(frame, wire.Attach)):
            return frame
        pieces = [replace(one, path=self.source.pieces[0].path) for one in sent.source.pieces]
        source = replace(sent.source, pieces=pieces)
        return msgpack.encode(replace(attach, source=source, max_rows=sent.max_rows))

    @contextmanager
    def attached(self, *before):
        """A link that is ready for fetches. `before` go through the door first."""
        with self.link() as (link, attach), open_socket(zmq.PUSH) as door:
            door.connect(f"ipc://{self.door}")
            for frames in [*before, [msgpack.encode(attach)]]:
                door.send_multipart(frames)
            assert decoded(link.recv(), wire.Reply) == wire.Passed("load")
            link.send(b"")
            assert decoded(link.recv(), wire.Reply) == wire.Passed("attach", os.getpid())
            yield link


def open_socket(kind):
    made = wire.new_socket(kind)
    made.rcvtimeo = made.sndtimeo = 1000 * PATIENCE_SECONDS
    return made


def rank_of(worker, door):
    return Rank(PleOptions(ple_socket=door, ple_startup_timeout=PATIENCE_SECONDS), worker)


def fetch(provider):
    provider.prefetch(IDS)
    provider.gather_into(out := torch.empty(len(IDS), 8))
    return out


@pytest.fixture(scope="module")
def scene():
    with tempfile.TemporaryDirectory() as folder, FakeWorker() as worker:
        yield Scene(Path(folder), worker)


@settings(max_examples=60)
@given(frames=damaged(ATTACH, wire.Fetch(1, 2)))
@example(frames=AWKWARD)
def test_ranks_are_still_served_after_any_frames_at_the_door(scene, frames):
    with (
        scene.link() as (_, attach),
        scene.attached([scene.confined(frame, attach) for frame in frames]),
    ):
        assert torch.equal(fetch(scene.bystander), ROWS[IDS])


def test_senseless_attachments_leave_no_thread_and_short_log_lines(scene, caplog):
    before = {*threading.enumerate()}
    with scene.link() as (_, attach):
        names = "nobody listens", "too long" * 1000
        sent = [msgpack.encode(replace(attach, socket=str(scene.folder / n))) for n in names]
    with scene.attached(sent, AWKWARD):
        pass
    wait_until(lambda: {*threading.enumerate()} <= before, 5)
    assert 0 < max(map(len, caplog.messages)) < 300


@settings(max_examples=60)
@given(frames=damaged(wire.Fetch(1, 2), wire.Fetch(2, 5), wire.Rows(1, 2, 0)))
@example(frames=AWKWARD[2:3])
@example(frames=AWKWARD[4:])
def test_a_rank_s_bad_frame_drops_only_that_rank(scene, frames):
    with scene.attached() as link:
        link.send_multipart(frames)
        answer = decoded(link.recv(), wire.Reply)
    asked = decoded(frames[0], wire.Fetch)
    if asked and asked.step == 1 and 0 <= asked.count <= 4:
        assert answer == wire.Rows(1, asked.count, asked.count)
    else:
        assert len(answer.reason) < 300
    assert torch.equal(fetch(scene.bystander), ROWS[IDS])


@pytest.mark.parametrize("turn", range(3))
@settings(max_examples=20)
@given(frames=damaged(wire.Passed("load"), wire.Rows(1, 2, 0), wire.Failure("no")))
@example(frames=AWKWARD[2:3])
@example(frames=AWKWARD[4:])
def test_a_rank_takes_no_rows_from_a_table_process_that_talks_nonsense(scene, turn, frames):
    answers = [wire.Passed("load"), wire.Passed("attach"), wire.Rows(1, 2, 0)]
    sent = decoded(frames[0], wire.Reply)
    if type(sent) in (wire.Rows, wire.Passed):  # Any value is right for a metric.
        sent = replace(sent, **{"cache_hits" if type(sent) is wire.Rows else "pid": 0})
    assume(answers[turn] != sent)
    with (
        FakeWorker() as worker,
        ThreadPoolExecutor(1) as pool,
        open_socket(zmq.PULL) as door,
        open_socket(zmq.PAIR) as link,
    ):
        door.bind(f"ipc://{(path := worker.runtime_dir / 'door')}")
        rows = pool.submit(lambda: fetch(Provider(rank_of(worker, path), scene.table)))
        link.connect(f"ipc://{decoded(door.recv(), wire.Attach).socket}")
        for answer in answers[:turn]:
            link.send(msgpack.encode(answer))
        link.send_multipart(frames)
        error = rows.exception()
    assert isinstance(error, EngineError if turn == 2 else ConfigError) and len(str(error)) < 300
