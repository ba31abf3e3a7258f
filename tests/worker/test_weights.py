"""New weights in a live model, and the fingerprint that follows them."""

import pytest
import torch
from safetensors.torch import load_file

from hookspecs import RequestError
from host.worker.orders import Invoke
from support import Engine, random_prompt, request
from support.oracle import load as load_model
from support.ranks import on_ranks

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(engine, tensors):
    worker = engine.worker
    worker._calls.exposed["load"] = lambda: [
        worker._weights.load_weights([p]) for p in tensors.items()
    ]
    engine.executor.invoke(Invoke("load", {}, 60))
    engine.executor.settle(load=True)


def answer(engine):
    return engine.run(request(random_prompt(20), seed=1, logprobs=3))


@pytest.mark.parametrize("ops", ["native", "reference"])
def test_the_fingerprint_and_the_bits_depend_on_the_values_alone(tiny_checkpoint, ops):
    folders = [tiny_checkpoint("qwen3", seed, attention_bias=True) for seed in (0, 1)]
    engine, fresh = (Engine(folder, dtype="float16", ops=ops) for folder in folders)
    assert engine.executor.fingerprint != fresh.executor.fingerprint
    load(engine, load_file(folders[1] / "model.safetensors"))
    assert engine.executor.fingerprint == fresh.executor.fingerprint
    assert answer(engine) == answer(fresh)
    assert Engine(folders[1], ops=ops).executor.fingerprint != fresh.executor.fingerprint


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4_exp"])
def test_the_unsharded_digest_follows_the_whole_weights_on_any_ranks(tiny_checkpoint, family):
    folder = tiny_checkpoint(family)
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in sorted(tensors) if "down_proj" in name)
    changed = tensors[name].clone()
    changed[0, -1] += 1  # Only the last rank holds it.

    def digests(ranks):
        weights = load_model(folder, ranks, dtype="bfloat16").weights
        found = [weights.unsharded_digest()]
        for new in {name: changed}, tensors:
            update = weights.new_update()
            for pair in new.items():
                update.add(*pair)
            update.load()
            found.append(weights.unsharded_digest())
        return found

    first, second, again = alone = digests(None)
    assert first == again != second
    assert on_ranks(2, digests) == [alone, alone]


def test_a_tied_head_may_be_sent_but_must_equal_the_embedding(tiny_checkpoint):
    engine = Engine(tiny_checkpoint(tie_word_embeddings=True))
    before, table = engine.executor.fingerprint, torch.randn(259, 64)
    with pytest.raises(RequestError, match="ties them"):
        load(engine, {EMBEDDING: table, HEAD: table + 1})
    assert engine.executor.fingerprint == before
    load(engine, {HEAD: table, EMBEDDING: table})
    load(engine, {HEAD: table})
    assert engine.executor.fingerprint != before


def test_weights_cannot_be_loaded_behind_the_engine_s_back(tiny_checkpoint):
    with pytest.raises(RuntimeError, match="only on the thread of a hook or a call"):
        Engine(tiny_checkpoint()).worker._weights.load_weights({HEAD: torch.zeros(259, 64)})
