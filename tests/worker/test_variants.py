"""A model's variants in the engine and the workers, whichever plugin adds them."""

import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from hookspecs import RequestError
from hookspecs.llama import Layer
from hookspecs.metrics import read_metric
from host.runtime.executor import Executor
from support import Engine, random_prompt, request
from support.families import families
from support.oracle import forward, load, new_caches
from support.quantized import PartlyQuantized
from support.ranks import on_ranks
from support.variants import change, random_matrices

ASKED = {"max_tokens": 12, "seed": 1, "logprobs": 3, "ignore_eos": True}
UP = "model.layers.0.mlp.up_proj.weight"


def add(engine, name, seed, rank=5):
    change(engine, lambda model: model.add_variant(name, random_matrices(model, seed, rank)))


def with_variants(folder, **options):
    engine = Engine(folder, **options)
    for seed, (name, rank) in enumerate({"a": 5, "b": 20}.items()):
        add(engine, name, seed, rank)
    return engine


def bits(outputs):
    tokens = [token for output in outputs for token in output.token_ids]
    return tokens, [entry for output in outputs for entry in output.logprobs]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"quantization": "int8"}),
        ("qwen3_5", {}),
        *((family, {}) for family in ("gemma4", "qwen3_moe", "qwen4_exp", "lfm2")),
    ],
)
@pytest.mark.slow_after(3)
def test_bits_are_the_same_alone_batched_chunked_cached_drafted_and_preempted(
    tiny_checkpoint, family, options
):
    folder, names = tiny_checkpoint(family), [None, "a", "b"]
    asked = [request(random_prompt(n), variant=name, **ASKED) for n in (90, 28) for name in names]
    solitary = with_variants(folder, enable_prefix_caching=False, **options)
    alone = [bits(solitary.run(one)[0]) for one in asked]
    assert len({repr(one) for one in alone}) == len(asked)
    assert [bits(Engine(folder, **options).run(one)[0]) for one in asked[::3]] == alone[::3]

    busy = with_variants(folder, max_num_batched_tokens=37, threads=2, **options)
    assert [*map(bits, busy.run(*asked))] == alone

    class Oracle:
        def propose(self, requests, limits):
            replies = [alone[asked.index(one.request)][0] for one in requests]
            done = [len(one.token_ids) - len(one.request.prompt_token_ids) for one in requests]
            return [reply[at : at + 3] for reply, at in zip(replies, done, strict=True)]

    busy.core.drafts.use(Oracle(), "the test", 259)
    again = busy.run(*asked)
    assert [*map(bits, again)] == alone
    assert all(one[0].cached_tokens >= 64 and len(one) < 12 for one in again[:3])

    cramped = with_variants(folder, kv_cache_tokens=192, **options)
    assert [*map(bits, cramped.run(*asked))] == alone
    assert read_metric(cramped.metrics.render().decode(), "num_preemptions_total")


def test_requests_keep_their_variant_and_no_kv_crosses_whatever_becomes_of_names(tiny_checkpoint):
    folder, rng, prompt = tiny_checkpoint(num_hidden_layers=1), random.Random(0), random_prompt(60)
    expected = {None: bits(Engine(folder).run(request(prompt, **ASKED))[0])}
    for seed in range(4):
        add(fresh := Engine(folder), "only", seed, 1 + 7 * seed)
        expected[seed] = bits(fresh.run(request(prompt, variant="only", **ASKED))[0])

    engine, seeds, began, outputs = Engine(folder, kv_cache_tokens=320), {}, [], []
    for step in range(400):
        action, name = rng.random() if step < 200 else 1, rng.choice("ab")
        if action < 0.15:
            seeds[name] = seed = rng.randrange(4)
            add(engine, name, seed, 1 + 7 * seed)
        elif action < 0.2:
            seeds.pop(name, None)
            change(engine, lambda model, name=name: model.remove_variant(name))
        elif action < 0.45:
            name = rng.choice([name, name, None])
            engine.core.add(len(began), request(prompt, variant=name, session_id="s", **ASKED))
            began.append(name and seeds.get(name, "unknown"))
            outputs.append([])
        engine.core.step()
        for ticket, output in engine.core.take_outputs().items():
            outputs[ticket].append(output)
        engine.executor.drop_unnamed(engine.core.variants_in_use)

    assert {*began} == {*expected, "unknown"}
    for seed, own in zip(began, outputs, strict=True):
        assert own[0].status == 404 if seed == "unknown" else bits(own) == expected[seed]
    assert len(engine.worker._weights.variants.slots) == 1 + len({*seeds.values()})


def test_a_variant_that_nothing_uses_gives_its_memory_back(tiny_checkpoint):
    add(engine := Engine(tiny_checkpoint(num_hidden_layers=1)), "a", 0)
    engine.run(request([5, 6], variant="a", **ASKED))
    [site] = engine.worker._weights.places[UP].sites().each
    memory = weakref.ref(site.layer.table.factors[1, site.part].values.untyped_storage())
    change(engine, lambda model: model.remove_variant("a"))
    assert memory() is not None
    engine.executor.drop_unnamed(engine.core.variants_in_use)
    assert memory() is None


def test_a_decode_step_with_variants_is_replayed(tiny_checkpoint):
    engine = with_variants(tiny_checkpoint(num_hidden_layers=1))
    engine.run(*(request([5, 6], variant=name, **ASKED) for name in "ab"))
    [tape] = engine.worker.runner._captured._varied.values()
    assert tape.recorded


def test_a_variant_stays_on_top_of_new_weights(tiny_checkpoint):
    old, new = (tiny_checkpoint(seed=seed, num_hidden_layers=1) for seed in (0, 1))
    engine, asked = with_variants(old), request(random_prompt(40), variant="b", **ASKED)
    engine.run(asked)
    change(engine, lambda model: model.load_weights(load_file(new / "model.safetensors")))
    engine.core.cache.forget_prefixes()
    assert engine.run(asked) == with_variants(new).run(asked)
    assert engine.executor.fingerprint == Engine(new).executor.fingerprint


def test_what_cannot_vary_is_refused_by_name(tiny_checkpoint):
    engine = Engine(tiny_checkpoint("qwen3_moe"))
    for name in "embed_tokens", "norm", "layers.0.mlp.experts.1.up_proj":
        matrices = {f"model.{name}.weight": (torch.ones(1, 64), torch.ones(32, 1))}
        with pytest.raises(RequestError, match=f"{name}.weight cannot vary"):
            change(engine, lambda model, matrices=matrices: model.add_variant("a", matrices))
    with pytest.raises(RequestError, match="changes no weight"):
        change(engine, lambda model: model.add_variant("a", {}))
    assert not engine.core.variants


def test_ranks_that_add_different_values_add_nothing(tiny_checkpoint):
    engine, other = (Engine(tiny_checkpoint(num_hidden_layers=1)) for _ in range(2))
    theirs, answers = other.worker._weights, []
    other.worker._calls.exposed["change"] = lambda: theirs.add_variant(
        "a", random_matrices(theirs, 1)
    )
    link = SimpleNamespace(
        send=lambda order: answers.append(other.worker.obey(order)), answer=lambda _: answers.pop()
    )
    engine.executor = Executor(engine.worker, [link])
    with pytest.raises(RequestError, match="ranks 0 and 1 differ in the variant 'a'"):
        add(engine, "a", 0)
    engine.executor.settle(load=False)
    assert not (engine.executor.variants or theirs.variant_names)
    add(engine, "a", 1)
    assert [*engine.executor.variants] == theirs.variant_names == ["a"]


def test_a_layer_whose_rows_are_not_tokens_fails_only_the_variants_requests(
    tiny_checkpoint, monkeypatch
):
    def add_to(layer, hidden, mixed):
        hidden += layer.mlp(hidden.repeat(3, 1), layer.mlp_norm)[: len(hidden)]

    monkeypatch.setattr(Layer, "add_to", add_to)
    engine, plain = with_variants(tiny_checkpoint(num_hidden_layers=1)), request([5, 6], **ASKED)
    [error], beside = engine.run(request([5, 6], variant="a", **ASKED), plain)
    assert "no variant can change model.layers.0.mlp" in str(error)
    assert [beside] == engine.run(plain)


def logits(folder, ranks=None, checkpoint=None, ops="native"):
    """Of one prompt on the model, and of the same on a variant, in one batch. And its digest."""
    loaded, updates = load(folder, ranks, ops, checkpoint), []
    with loaded.weights.collecting(updates, print):
        loaded.weights.add_variant("a", random_matrices(loaded.weights, 0))
    updates[0].load()
    chunks = [(random_prompt(7), 0, [block]) for block in (0, 1)]
    with loaded.weights.variants.selecting([torch.tensor([0] * 7 + [1] * 7).int()]):
        both = forward(loaded, new_caches(loaded), *chunks)
    assert both[:7].equal(forward(loaded, new_caches(loaded), *chunks)[:7])
    assert (both[:7] - both[7:]).abs().max() > 1
    return both, loaded.weights.variants.names["a"]


@pytest.mark.parametrize("family", families("llama", "qwen3_next"))
def test_two_ranks_give_what_one_does(tiny_checkpoint, family):
    folder = tiny_checkpoint(family)
    expected, digest = logits(folder)
    for found, theirs in on_ranks(2, lambda ranks: logits(folder, ranks)):
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        assert theirs == digest


def test_a_quantized_checkpoint_varies_as_its_dequantized_weights_do(tiny_checkpoint):
    folder = tiny_checkpoint(num_hidden_layers=1, hidden_size=256, intermediate_size=512)
    checkpoint = PartlyQuantized(folder, "zeros", "mlp.")
    expected, _ = logits(folder, None, checkpoint, "reference")
    for size in 1, 2:
        for found, _ in on_ranks(size, lambda ranks: logits(folder, ranks, checkpoint)):
            # The kernels round a quantized matrix's inputs to 8 bits, which the base rows show.
            errors = (found - expected).abs().unflatten(0, (2, 7)).mean((1, 2))
            assert errors[1] < 2 * errors[0] < 0.1
