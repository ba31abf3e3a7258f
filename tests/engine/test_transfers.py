"""KV connectors and leases, on the core without a model."""

import random
from concurrent.futures import Future

import pytest

from hookspecs import Export, Load, RequestError
from support.rig import BLOCK, Rig, next_token, some_windows


class Store:
    """Both halves of a connector that knows every prefix. A test says when and how a load ends."""

    def __init__(self, rig, name, offer=lambda length: length - 1, required=False):
        self.rig, self.offer, self.required = rig, offer, required
        self.loads, self.exports, self.open, self.prompts = [], [], set(), {}
        rig.core.transfers.connectors[name] = rig.transports[name] = self

    def match(self, request):
        self.open.add(request)
        return self.offer(len(request.request.prompt_token_ids))

    def load(self, request, lease):
        self.prompts[lease.id] = list(request.request.prompt_token_ids)
        return Load(ticket=b"", timeout_seconds=10, required=self.required)

    def forget(self, request, failure):
        self.open.remove(request)

    def wants_export(self, request):
        return bool(request.request.extensions)

    def export(self, request, lease):
        self.prompts[lease.id] = list(request.request.prompt_token_ids)
        return Export(ticket=b"", extensions={"lease": lease.id})

    def start(self, order):
        futures = [Future(), Future()]
        (self.loads if order.kind == "load" else self.exports).append((order.lease, futures))
        return futures

    def cells(self, lease):
        """Each place in the leased blocks, with what belongs there."""
        prompt = self.prompts[lease.id]
        for slot, position in self.rig.leased(lease):
            yield self.rig.slots, slot, prompt[: position + 1]
        for block in lease.block_ids.get("state", []) if lease.end_token else []:
            yield self.rig.states, block, prompt[: lease.end_token]

    def land(self, index=0, error=None):
        lease, futures = self.loads.pop(index)
        for memory, place, content in self.cells(lease):
            memory[place] = "garbage" if error else content
        futures[0].set_result(None)
        futures[1].set_exception(error) if error else futures[1].set_result(None)

    def read_out(self, index=0):
        lease, futures = self.exports.pop(index)
        for memory, place, content in self.cells(lease):
            assert memory[place] == content
        for future in futures:
            future.set_result(None)


@pytest.mark.parametrize(
    "seed", [*range(115), *(pytest.param(n, marks=pytest.mark.slow) for n in range(115, 200))]
)
@pytest.mark.slow_after(40)
def test_whatever_transfers_do_no_answer_is_wrong_and_nothing_leaks(seed):
    rng = random.Random(seed)
    blocks = rng.randint(4, 24)
    states = rng.randint(2, 12) if seed % 2 else 0
    rig = Rig(
        blocks,
        recurrent=states,
        max_num_seqs=rng.randint(1, 6),
        enable_prefix_caching=seed % 7 != 0,
        **some_windows(rng, blocks, leased=True) if seed >= 100 else {},
    )
    stores = [Store(rig, name, lambda n: rng.choice([n - 1, rng.randint(0, n)])) for name in "ab"]
    stems = [rng.choices(range(5), k=blocks * BLOCK) for _ in range(3)]
    prompts, aborted = [], set()
    for _ in range(300):
        action, store = rng.random(), rng.choice(stores)
        if action < 0.2:
            prompts.append(rng.choice(stems)[: rng.randint(1, blocks * BLOCK - 3)])
            extensions = {"export": True} if rng.random() < 0.3 else {}
            rig.add(
                prompts[-1], max_tokens=3, priority=rng.choice([0, 0, 1]), extensions=extensions
            )
        elif action < 0.25 and prompts:
            aborted.add(ticket := rng.randrange(len(prompts)))
            rig.core.abort(ticket)
        elif action < 0.45 and store.loads:
            store.land(rng.randrange(len(store.loads)), rng.choice([None, None, OSError()]))
        elif action < 0.6 and store.exports:
            store.read_out(rng.randrange(len(store.exports)))
        else:
            rig.step()
    for _ in range(5000):
        for store in stores:
            while store.loads:
                store.land()
            while store.exports:
                store.read_out()
        rig.step()
        if not rig.core.num_active and not rig.core.transfers.leases:
            break

    assert rig.core.cache.usage == rig.core.num_active == 0
    assert not any(store.open for store in stores)
    for ticket, (prompt, outputs) in enumerate(zip(prompts, rig.outputs, strict=True)):
        if outputs and isinstance(outputs[-1], RequestError):
            assert outputs.pop().status == 503
        else:
            assert len(outputs) == 3 or ticket in aborted
        for output in outputs:
            assert output.token_ids == [next_token(prompt)]
            prompt = [*prompt, *output.token_ids]


def test_a_load_waits_for_every_rank_outside_the_policy_s_sight():
    seen = []
    rig = Rig(plan=lambda view: seen.extend(r.request.request_id for r in view.prefills))
    store = Store(rig, "a", lambda length: length - 1 if length > 9 else 0)
    rig.add(range(11))
    rig.add([1] * 5)
    assert rig.step().prefill_tokens == {"1": 5}
    _, [first, _] = store.loads[0]
    first.set_result(None)
    assert not rig.core.step()
    assert seen == ["1"]
    store.loads[0][1][0] = Future()
    store.land()
    assert rig.step().prefill_tokens == {"0": 1}
    assert rig.outputs[0][0].cached_tokens == 10


def test_the_longest_match_is_loaded_and_only_beyond_the_prefix_cache():
    rig = Rig()
    rig.add(range(6))
    rig.drain()
    short, long = Store(rig, "a", lambda _: 8), Store(rig, "b", lambda _: 99)
    rig.add(range(14))
    rig.step()
    [(lease, _)] = long.loads
    assert (short.loads, lease.start_token, lease.end_token) == ([], 4, 13)


@pytest.mark.parametrize("required", [False, True])
def test_a_load_that_times_out_keeps_its_blocks_until_it_reports(required):
    rig = Rig(blocks=8)
    store = Store(rig, "a", required=required)
    rig.add(range(9))
    rig.step()
    rig.clock.advance(10)
    rig.drain()
    [output] = rig.outputs[0]
    assert output.status == 502 if required else output.cached_tokens == 0
    assert rig.core.cache.usage == 2 / 8
    store.land(error=OSError())
    rig.step()
    assert rig.core.cache.usage == 0
    assert rig.metrics.value("kv_load_failures_total") == 1


def test_a_connector_hears_of_a_request_that_a_pause_holds():
    rig = Rig()
    store = Store(rig, "a")
    rig.core.hold()
    ticket = rig.add(range(9))
    rig.step()
    assert (len(store.open), store.loads) == (1, [])
    rig.core.abort(ticket)
    assert not store.open


def test_a_request_is_refused_only_when_a_stalled_load_has_long_kept_its_room():
    rig = Rig(blocks=4)
    Store(rig, "a")
    rig.add(range(15))
    rig.step()
    rig.clock.advance(10)
    assert not rig.core.step()
    rig.clock.advance(2)
    rig.step()
    assert rig.outputs[0][0].status == 503


def test_small_requests_do_not_pass_a_load_that_waits_for_room():
    rig = Rig(blocks=4)
    rig.add([1], max_tokens=3)
    rig.step()
    store = Store(rig, "a", lambda length: length - 1)
    rig.add(range(15))
    rig.add([2])
    while not store.loads:
        rig.step()
    assert rig.outputs[2] == []


@pytest.mark.parametrize("room", [{"max_num_seqs": 1}, {"blocks": 4}])
def test_a_load_does_not_take_the_room_that_an_earlier_request_waits_for(room):
    rig = Rig(**room)
    store = Store(rig, "a", lambda length: 11 if length == 12 else 0)
    for first, length in (0, 10), (20, 10), (40, 12):
        rig.add(range(first, first + length), max_tokens=2)
    while not store.loads:
        rig.step()
    assert rig.outputs[1][-1].finish_reason == "length"


@pytest.mark.parametrize("method", ["match", "load", "forget", "wants_export", "export"])
@pytest.mark.parametrize(
    "fault",
    [
        lambda *_: 1 / 0,
        lambda *_: "nonsense",
        lambda *_: Load(ticket=b"", timeout_seconds=None),
        lambda *_: Export(until=1),
    ],
)
def test_a_connector_s_bug_harms_no_request(method, fault):
    rig = Rig()
    setattr(store := Store(rig, "a"), method, fault)
    rig.add(range(9), extensions={"export": True})
    for _ in range(4):
        rig.step()
        for _ in store.loads:
            store.land()
        for _ in store.exports:
            store.read_out()
    assert rig.outputs[0][0].token_ids == [next_token(range(9))]
    assert rig.core.cache.usage == 0


def test_a_failed_export_is_counted_and_names_its_plugin(caplog):
    rig = Rig()
    store = Store(rig, "store", offer=lambda length: 0)
    for _ in range(2):
        rig.add(range(9), extensions={"export": True})
    rig.drain()
    store.read_out()
    [(_, (first, second))] = store.exports
    first.set_result(None)
    second.set_exception(OSError("the disk is full"))
    rig.step()
    assert rig.metrics.value("kv_export_failures_total") == 1
    assert "Plugin store could not export a prompt's KV: the disk is full" in caplog.text
    assert rig.metrics.value("kv_cache_usage_perc") == 0


def export_many(rig, count=10):
    for first in range(count):
        rig.add(range(100 * first, 100 * first + 9), extensions={"export": True})
        rig.drain()


def test_exports_that_never_end_pin_only_half_of_the_cache():
    rig = Rig(blocks=16)
    store = Store(rig, "a", lambda _: 0)
    export_many(rig)
    assert (len(store.exports), rig.core.cache.usage) == (4, 0.5)
    assert rig.metrics.value("kv_export_failures_total") == 6
    store.read_out()
    export_many(rig, 1)
    assert len(store.exports) == 4


def test_an_export_that_breaks_its_promise_counts_from_then_on():
    rig = Rig(blocks=16)
    store = Store(rig, "a", lambda _: 0)
    store.export = lambda *_: Export(ticket=b"", timeout_seconds=100)
    export_many(rig, 5)
    rig.clock.advance(100)
    export_many(rig, 1)
    assert len(store.exports) == 5


@pytest.mark.parametrize("required", [False, True])
def test_loads_that_never_end_pin_only_half_of_the_cache_and_hold_up_no_other(required):
    rig = Rig(blocks=16, max_num_seqs=8)
    store = Store(rig, "a", lambda length: 16 if length == 17 else 0, required)
    loads = [rig.add(range(100 * first, 100 * first + 17)) for first in range(3)]
    other = rig.add([1])
    rig.step()
    assert (len(store.loads), len(rig.outputs[other])) == (2, 1)
    rig.clock.advance(10)
    rig.drain()
    ends = [getattr(rig.outputs[ticket][0], "status", "computed") for ticket in loads]
    assert (ends, rig.core.cache.usage) == ([502 if required else "computed"] * 3, 0.5)


@pytest.mark.parametrize("loads", [False, True])
def test_a_window_frees_its_blocks_only_after_their_lease(loads):
    rig = Rig(window=BLOCK)
    store = Store(rig, "a", lambda length: length - 1 if loads else 0)
    rig.add(range(41), max_tokens=9, extensions={} if loads else {"export": True})
    while not (store.loads or store.exports):
        rig.step()
    assert rig.core.cache.usage == 11 / 64
    store.land() if loads else store.read_out()
    rig.step()
    assert rig.core.cache.usage == 2 / 64


def test_a_session_that_exports_keeps_the_blocks_before_its_window():
    rig = Rig(blocks=16, window=BLOCK)
    store = Store(rig, "a", lambda _: 0)
    for first, session in (0, "s"), (100, None), (200, None), (0, "s"):
        rig.add(range(first, first + 29), session_id=session, extensions={"export": True})
        rig.drain()
        store.read_out()
    assert rig.outputs[-1][0].cached_tokens == 28
