"""Tokens to text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from hookspecs import RequestError
from host.common.model_source import find_model
from host.engine.structured.constraints import Grammars
from host.frontend.detokenizer import Detokenizer
from host.frontend.stops import StopStrings
from host.frontend.tokenizer import Tokenizer
from support import REAL_MODEL
from support.reasoner import renderer_of


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(find_model(REAL_MODEL))


def stream(tokenizer, tokens, stops=(), skip=False):
    text = Detokenizer(tokenizer, tokenizer.special_ids if skip else set())
    stopper, pieces = StopStrings(tokenizer.stop_patterns(tuple(stops))), []
    for token in tokens:
        pieces.append(stopper.push(text.push(token)))
        if stopper.found:
            return pieces
    return [*pieces, stopper.release() + text.finish()]


@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=30))
def test_any_tokens_stream_to_what_the_library_decodes(tokenizer, tokens):
    assert "".join(stream(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_no_character_is_split(tokenizer):
    text = "👩‍🔬 你好, wörld 🦄"
    pieces = stream(tokenizer, tokenizer.encode(text))
    assert "".join(pieces) == text
    assert "" in pieces[:-1]


@given(st.text("ab é", max_size=30), st.text("ab é", min_size=1, max_size=5))
def test_exactly_the_text_before_a_stop_string_is_sent(tokenizer, text, stop):
    assert "".join(stream(tokenizer, tokenizer.encode(text), [stop])) == text.partition(stop)[0]


def test_tokenizer_json_is_used_as_it_stands(tokenizer):
    backend = Backend.from_file(str(find_model(REAL_MODEL) / "tokenizer.json"))
    assert tokenizer.encode("1 22  333") == backend.encode("1 22  333").ids


def test_special_tokens_are_skipped_on_request(tokenizer):
    tokens = tokenizer.encode("a<|im_start|>b")
    assert "".join(stream(tokenizer, tokens, skip=True)) == "ab"
    assert "".join(stream(tokenizer, tokens, skip=False)) == "a<|im_start|>b"


def test_a_sentencepiece_vocabulary_keeps_spaces_and_joins_bytes(tmp_path):
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Backend(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)

    tokens = tokenizer.encode("ab 你 a")
    assert "".join(stream(tokenizer, tokens)) == " ab 你 a"
    assert tokenizer.token_text(tokens[3]) == "bytes:\\xe4"
    cursor = Grammars(tokenizer.vocabulary()).start('start: " ab 你 a"')
    assert [cursor.take(token, is_stop=False) for token in tokens][-2:] == [False, True]
    with pytest.raises(RequestError, match="no chat template"):
        renderer_of(tokenizer).render([{"role": "user", "content": "a"}], [], {})
