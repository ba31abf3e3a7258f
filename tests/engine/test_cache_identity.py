"""What tells one request's KV from another's, on the core without a model."""

import pytest

from support.rig import BLOCK, Rig

PROMPT = [1, 2, 3, 4, 0] * 2


class Recorder:
    """A connector that loads and exports nothing."""

    def __init__(self):
        self.seen = []

    def wants_export(self, request, *_):
        self.seen.append(request)
        return False

    match = forget = wants_export


def rig_with(**connectors):
    rig = Rig()
    rig.core.variants = {"a": b"first", "b": b"second", "twin of a": b"first"}
    rig.core.transfers.connectors |= connectors
    return rig


def test_a_prefix_digest_follows_the_tokens_the_salt_and_the_variants_values():
    rig = rig_with(recorder=(recorder := Recorder()))

    def digests(prompt=PROMPT, **fields):
        rig.add(prompt, **fields)
        return [recorder.seen[-1].prefix_digest(end) for end in range(len(prompt) + 1)]

    plain, first = digests(), digests(variant="a")
    others = digests(variant="b"), digests(cache_salt="s"), digests(variant="a", cache_salt="s")
    assert len({*plain, *first}.union(*others)) == 5 * len(plain)
    assert digests(variant="twin of a") == first
    for kept in range(len(PROMPT)):
        changed = digests([*PROMPT[:kept], 9], variant="a")
        assert changed[:-1] == first[: kept + 1] and changed[-1] not in first
    for end in -1, len(PROMPT) + 1:
        with pytest.raises(ValueError, match="10 tokens"):
            recorder.seen[0].prefix_digest(end)


@pytest.mark.parametrize("recurrent", [0, 16])
def test_the_prefix_cache_follows_values_and_not_names(recurrent):
    rig = Rig(recurrent=recurrent)

    def hits(**variants):
        rig.core.variants = variants
        ticket = rig.add(PROMPT, variant=next(iter(variants), None), session_id="s")
        rig.drain()
        return rig.outputs[ticket][0].cached_tokens >= 2 * BLOCK

    found = [hits(), hits(a=b"1"), hits(a=b"1"), hits(a=b"2"), hits(b=b"1"), hits()]
    assert found == [False, False, True, False, True, True]


def test_a_connector_for_api_1_0_never_hears_of_a_request_with_a_variant():
    rig = rig_with(old=(old := Recorder()), new=(new := Recorder()))
    rig.core.transfers.older.add("old")
    for variant in "a", None:
        rig.add(PROMPT, variant=variant)
    rig.drain()
    assert [view.request.variant for view in old.seen] == [None] * 3
    assert [view.request.variant for view in new.seen] == ["a"] * 3 + [None] * 3
