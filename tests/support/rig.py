"""The core on a fake clock, with a worker that needs no model."""

import math
from collections import Counter
from functools import partial

from hookspecs import CacheGroup, CacheLayout, Config, StepPlan, TokenLogprobs
from hookspecs.metrics import Registry
from hookspecs.testing import FakeClock
from host.engine.core import Core
from host.worker.step import ChunkResult
from support import request

BLOCK = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 5


def some_windows(rng, blocks, leased=False):
    """A rig's options for a model whose layers all slide, or some, in as small a pool as may be."""
    window = rng.randint(1, 3 * BLOCK)
    least = blocks if leased else min(math.ceil(window / BLOCK) + 1, blocks)
    return rng.choice(
        [{"window": window}, *[{"sliding": (rng.randint(least, blocks), window)}] * 2]
    )


class Rig:
    """A core whose worker stores in each slot the prefix that led to it, and checks every read.

    Its groups are "kv", which has `window`, then "state", and then "sliding", of which `sliding`
    gives the blocks and the window.
    """

    def __init__(self, blocks=64, plan=None, recurrent=0, window=None, sliding=None, **options):
        self.config = Config(**{"max_num_seqs": 4, "max_num_batched_tokens": 16} | options)
        groups = [CacheGroup("kv", "attention", blocks, window)]
        if recurrent:
            groups.append(CacheGroup("state", "recurrent", recurrent))
        if sliding:
            groups.append(CacheGroup("sliding", "attention", *sliding))
        self.groups = groups
        self.clock, self.metrics = FakeClock(), Registry("host")
        self.core = Core(self.config, CacheLayout(BLOCK, groups), self, self.clock, self.metrics)
        self.slots, self.states, self.reports, self.outputs = {}, {}, [], []
        self.transports, self.rows = {}, {}
        self.plan = plan or (lambda view: StepPlan())
        self.observe = self.reports.append
        self.core.planner.use(self, "the test")

    def launch(self, chunks):
        return partial(self.run, chunks)

    def run(self, chunks):
        assert 0 < len(chunks) <= self.config.max_num_seqs
        assert sum(c.end - c.start for c in chunks) <= self.config.max_num_batched_tokens
        self.clock.advance(0.25)
        for chunk in chunks:
            assert chunk.start < chunk.end or all(c.start == c.end for c in chunks)
        for group, *tables in zip(self.groups, *(c.block_ids for c in chunks), strict=True):
            assert all(0 <= block < group.num_blocks for table in tables for block in table)
            (self.attend if group.kind == "attention" else self.recur)(group, chunks, tables)
        results = []
        for chunk in chunks:
            picks = [ChunkResult(next_token(chunk.tokens[: row.end])) for row in chunk.sampled()]
            result, *result.following = picks or [ChunkResult()]
            result.prompt_logprobs = [TokenLogprobs(position, 1) for position in chunk.score]
            results.append(result)
        return results

    def attend(self, group, chunks, tables):
        """As in a kernel, all of a pass's writes come before its reads."""
        for reading in False, True:
            for chunk, table in zip(chunks, tables, strict=True):
                seen = max(chunk.start + 1 - group.window, 0) if group.window else 0
                for position in range(seen if reading else chunk.start, chunk.end):
                    slot = group.name, table[position // BLOCK], position % BLOCK
                    if reading:
                        assert self.slots[slot] == chunk.tokens[: position + 1]
                    else:
                        self.slots[slot] = chunk.tokens[: position + 1]

    def recur(self, group, chunks, tables):
        for chunk, (block, *_) in zip(chunks, tables, strict=True):
            if chunk.start == chunk.end:
                assert self.rows[block] == chunk.tokens
            assert chunk.start == 0 or self.states[block] == chunk.tokens[: chunk.start]
            self.states[block] = self.rows[block] = chunk.tokens[: chunk.end]
            for position, saved in chunk.saves:
                assert position % BLOCK == 0 or chunk.drafts
                assert chunk.start < position <= chunk.end
                self.states[saved] = self.rows[saved] = chunk.tokens[:position]

    def leased(self, lease):
        """Each slot of a lease's attention blocks, with its position."""
        for group in self.groups:
            for at in (
                range(lease.start_token, lease.end_token) if group.kind == "attention" else ()
            ):
                block = lease.block_ids[group.name][(at - lease.start_token) // BLOCK]
                yield (group.name, block, at % BLOCK), at

    def copy(self, order):
        name = self.groups[order.group].name
        if name == "state":
            for memory in self.states, self.rows:
                memory[order.target] = memory.get(order.source)
        else:
            for offset in range(BLOCK):
                content = self.slots.get((name, order.source, offset))
                self.slots[name, order.target, offset] = content

    def transfer(self, order):
        return self.transports[order.owner].start(order)

    def add(self, prompt, **fields):
        ticket = len(self.outputs)
        self.outputs.append([])
        self.core.add(ticket, request(list(prompt), str(ticket), **{"max_tokens": 1} | fields))
        return ticket

    def step(self):
        self.core.step()
        for ticket, output in self.core.take_outputs().items():
            self.outputs[ticket].append(output)
        self.check_books()
        return self.reports[-1] if self.reports else None

    def drain(self, limit=5000):
        for _ in range(limit):
            if not self.core.num_active:
                return
            self.step()
        raise AssertionError("requests did not end")

    def held(self, sequence, group):
        """The blocks that it should hold: none that lie a whole window before its current one."""
        window, table = self.groups[group].window, sequence.block_ids[group]
        if not window or sequence.exporters:
            return table
        return table[max(sequence.computed // BLOCK - math.ceil(window / BLOCK), 0) :]

    def check_books(self):
        scheduler = self.core.scheduler
        assert len(scheduler.running) <= self.config.max_num_seqs
        assert set(scheduler.running) == {
            s for s in scheduler.decoding + scheduler.prefills if s.block_ids
        }
        assert scheduler.prefill_of == {s.view: s for s in scheduler.prefills}
        assert scheduler.begun == [s for s in scheduler.prefills if s.block_ids]
        for group, pool in enumerate(self.core.cache.pools):
            sequences = [s for s in self.core._sequences.values() if s.block_ids]
            held = Counter(block for s in sequences for block in self.held(s, group))
            name = self.core.cache.layout.groups[group].name
            for entry in self.core.transfers.leases._open.values():
                held.update(entry.lease.block_ids[name])
            assert held == {block: users for block, users in enumerate(pool._users) if users}
            assert sorted([*held, *pool._blank, *pool._idle, *pool._spared]) == list(
                range(pool.size)
            )
            sessions = self.core.sessions._table.values()
            assert pool._favoured == Counter(digest for s in sessions for digest in s.hashes[group])
            assert all(pool._hash_of[block] in pool._favoured for block in pool._spared)
            assert not any(pool._hash_of[block] in pool._favoured for block in pool._idle)
