"""Strategies for what a confused peer may send: each gives the frames of one ZMQ message."""

from hypothesis import strategies as st
from msgspec import msgpack

EDGES = 0, 1, -1, 2**31 - 1, 2**31, 2**63 - 1, 2**64 - 1, -(2**63)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from(EDGES)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)
NESTED = b"\x91" * 100_000
LONG_WORD = "x" * 100_000
AWKWARD = [
    b"",
    b"\xdd\xff\xff\xff\xff",  # An array that claims four billion items.
    b"\x81\xa1?" + NESTED,  # Decoders recurse to skip a field that they do not know.
    msgpack.encode([LONG_WORD, 1]),  # They quote a tag that they do not know.
    msgpack.encode({"type": LONG_WORD}),
]


@st.composite
def _bytes_changed(draw, frames):
    frame = bytearray(draw(frames))
    at = draw(st.integers(0, len(frame) - 1))
    match draw(st.sampled_from(["cut", "flip", "insert", "nest"])):
        case "cut":
            del frame[at:]
        case "flip":
            frame[at] ^= draw(st.integers(1, 255))
        case "insert":
            frame[at:at] = draw(st.binary(min_size=1, max_size=4))
        case "nest":
            frame[at:] = NESTED
    return bytes(frame)


@st.composite
def _value_changed(draw, frames):
    root = [msgpack.decode(draw(frames))]
    holder, key = draw(st.sampled_from(list(_places(root))))
    holder[key] = draw(st.sampled_from(EDGES) | VALUES)
    return msgpack.encode(root[0])


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)


def damaged(*messages):
    """Garbage, and these messages with a byte or a value changed, alone or in several parts."""
    valid = st.sampled_from([msgpack.encode(message) for message in messages])
    garbage = st.binary(max_size=40) | st.sampled_from(AWKWARD)
    frame = _bytes_changed(valid) | _value_changed(valid) | garbage
    return frame.map(lambda one: [one]) | st.lists(frame | valid, min_size=2, max_size=3)


def decoded(frame, kind):
    """None if it is malformed."""
    try:
        return msgpack.decode(frame, type=kind)
    except (ValueError, RecursionError):
        return None
