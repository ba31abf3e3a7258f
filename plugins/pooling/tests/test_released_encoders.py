"""Released models against sentence-transformers, and the RAG example."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from hookspecs.testing import Server
from host.common.model_source import find_model
from support import REAL_MODEL

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "query: How many people live in Berlin?",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "",
    "  Die Straße ist naß.\r\n東京は日本の首都です。 Привет! 🙂 ",
    "def f(x):\n\treturn x [SEP] <pad> </s>",
    "A long text about tides, moons and harbours, which has to be cut. " * 40,
]


def downloaded(name):
    return find_model(name, pools=lambda _: True)


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
@pytest.mark.exhaustive_with("multilingual", "e5")
def test_an_embedding_model_matches_and_keeps_its_bits_in_a_batch(local, name):
    model = local(folder := downloaded(name), threads=2)
    ours = model.embed(TEXTS, truncate_prompt_tokens=-1)
    theirs = SentenceTransformer(str(folder)).encode(TEXTS, convert_to_tensor=True)
    assert torch.cosine_similarity(ours, theirs).min() > 0.99999
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    assert torch.equal(ours[:-1], torch.cat([model.embed(text) for text in TEXTS[:-1]]))


def test_a_cross_encoder_matches(local):
    folder = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")
    ours = local(folder, threads=2).score(TEXTS[0], TEXTS, truncate_prompt_tokens=-1)
    pairs = [(TEXTS[0], text) for text in TEXTS]
    theirs = CrossEncoder(str(folder)).predict(pairs, convert_to_tensor=True)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_the_rag_example_answers_from_the_right_document():
    script = Path(__file__).parents[3] / "examples/rag.py"
    with Server(MINILM) as embedder, Server(REAL_MODEL) as chatter:
        urls = f"--embed-url={embedder.url}/v1", f"--chat-url={chatter.url}/v1"
        command = [sys.executable, script, "What is the wifi password?", *urls]
        source, _, answer = subprocess.check_output(command, text=True).split("\n", 2)
    assert "wifi" in source and "bluewhale42" in answer
