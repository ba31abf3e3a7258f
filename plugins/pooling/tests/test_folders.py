"""Tiny models in this process, against sentence-transformers on the same folder."""

import codecs
import json
import random
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, processors

from hookhost_pooling.inputs import shares
from hookspecs import Config, ConfigError, RequestError, StepPlan
from host.plugins.settings import Settings
from host.runtime.preflight import Order, check
from support import Engine, random_prompt, request
from support.released import change_tensors

WORDS = "The quick brown Fox jumps over 13 lazy dogs, and then naps. Why? "
TEXTS = ["a", "", WORDS, "Is [SEP] or [PAD] here?", "  Füße 猫 ", WORDS * 2, WORDS[::-1] * 9]
CUT = {"truncate_prompt_tokens": -1}
close = partial(torch.testing.assert_close, atol=2e-5, rtol=2e-5)


def expected(folder, texts=TEXTS, **fields):
    return SentenceTransformer(str(folder)).encode(texts, convert_to_tensor=True, **fields)


def saved(source, folder, *steps, **fields):
    """As the installed sentence-transformers saves it."""
    model = SentenceTransformer(modules=[modules.Transformer(str(source)), *steps], **fields)
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def older(encoder, tmp_path, edit):
    """A folder in the form of the released models."""
    shutil.copytree(encoder(), tmp_path, dirs_exist_ok=True)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    edit(tmp_path / "1_Pooling/config.json", word_embedding_dimension=48, **flags)
    edit(tmp_path / "sentence_bert_config.json", max_seq_length=40, do_lower_case=True)
    return tmp_path


@pytest.mark.parametrize(
    ("family", "head", "config"),
    [
        ("bert", "", {}),
        ("bert", "ForPreTraining", {"hidden_act": "relu"}),
        ("bert", "ForTokenClassification", {"hidden_act": "silu"}),
        ("roberta", "ForMaskedLM", {"type_vocab_size": 1}),
        ("xlm-roberta", "", {"hidden_act": "gelu_new"}),
        ("mpnet", "ForMaskedLM", {}),
    ],
)
def test_a_bare_encoder_gives_the_mean(encoder, local, family, head, config):
    folder = encoder(family, head, **config)
    close(local(folder).embed(TEXTS, **CUT), expected(folder))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("ops", ["reference", "triton"])
def test_the_other_back_ends_agree(encoder, local, ops):
    folder = encoder("mpnet", "ForMaskedLM")
    close(local(folder, ops=ops).embed(TEXTS[:4]), expected(folder, TEXTS[:4]))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("option", [{"quantization": "int8"}, {"dtype": "bfloat16"}])
def test_smaller_weights_come_close(encoder, local, option):
    ours, theirs = local(encoder(), **option).embed(TEXTS, **CUT), expected(encoder())
    assert torch.cosine_similarity(ours, theirs).min() > 0.999 and not ours.allclose(theirs)


def test_layer_norms_may_have_their_old_names(encoder, local, tmp_path):
    shutil.copytree(encoder(), tmp_path, dirs_exist_ok=True)
    old = lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")  # noqa: E731
    change_tensors(tmp_path, lambda tensors: {old(name): one for name, one in tensors.items()})
    assert torch.equal(local(tmp_path).embed(WORDS), local(encoder()).embed(WORDS))


def test_an_older_folder_means_the_same_even_with_byte_order_marks(older, local):
    vectors = expected(older)
    for file in older.rglob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    model = local(older)
    assert model.config.max_model_len == 40
    close(model.embed(TEXTS, **CUT), vectors)


def test_max_model_len_replaces_the_folder_s_length(older, local, edit):
    vectors = local(older, max_model_len=90).embed(TEXTS, **CUT)
    edit(older / "sentence_bert_config.json", max_seq_length=90)
    close(vectors, expected(older))


def test_a_tokenizer_may_cut_on_the_left(older, local, edit):
    edit(older / "tokenizer_config.json", truncation_side="left")
    close(local(older).embed(TEXTS, **CUT), expected(older))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_prompts(encoder, local, tmp_path, include_prompt):
    pooling = modules.Pooling(48, modules.Pooling.POOLING_MODES[::-1], include_prompt)
    prompts = {"prompts": {"query": "ask: ", "other": "To do: "}, "default_prompt_name": "other"}
    model = local(saved(encoder(), tmp_path, pooling, **prompts))
    for name in None, "query":
        close(model.embed(TEXTS, prompt_name=name, **CUT), expected(tmp_path, prompt_name=name))
    with pytest.raises(RequestError, match=r"no prompt 'nope'; it has .*'query'"):
        model.embed("a", prompt_name="nope")


def test_dense_layers_norms_and_truncate_dim(encoder, local, tmp_path):
    torch.manual_seed(0)
    norm = modules.LayerNorm(20)
    torch.nn.init.normal_(norm.norm.weight), torch.nn.init.normal_(norm.norm.bias)
    steps = [
        modules.Pooling(48),
        modules.Dense(48, 30),
        modules.Normalize(),
        modules.Dense(30, 30, False, torch.nn.GELU(), use_residual=True),
        modules.Dense(30, 20, True, torch.nn.ReLU(), use_residual=True),
        norm,
    ]
    model = local(saved(encoder(), tmp_path, *steps, truncate_dim=17))
    close(vectors := model.embed(TEXTS, **CUT), expected(tmp_path))
    assert vectors.shape[1] == 17


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_an_embedding_model_scores_by_its_similarity(encoder, local, tmp_path, similarity):
    fields = {"prompts": {"query": "q: ", "document": "d: "}, "similarity_fn_name": similarity}
    scores = local(saved(encoder(), tmp_path, modules.Pooling(48), **fields)).score(
        "Fox?", TEXTS[:4]
    )
    oracle = SentenceTransformer(str(tmp_path))
    close(
        scores, oracle.similarity(oracle.encode_query("Fox?"), oracle.encode_document(TEXTS[:4]))[0]
    )


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("family", "activation"),
    [("bert", "Identity"), ("xlm-roberta", None), ("bert", None), ("mpnet", "Tanh")],
)
def test_a_cross_encoder(encoder, local, tmp_path, edit, family, activation):
    shutil.copytree(encoder(family, "ForSequenceClassification", num_labels=1), tmp_path / "old")
    if activation:
        named = {"sbert_ce_default_activation_function": f"torch.nn.{activation}"}
        edit(tmp_path / "old/config.json", **named)
    oracle = CrossEncoder(str(tmp_path / "old"))
    oracle.save(str(tmp_path / "new"), create_model_card=False)
    pairs = [(query, text) for query in ("Why?", TEXTS[-1], WORDS * 3) for text in TEXTS if text]
    for model in local(tmp_path / "old"), local(tmp_path / "new"):
        texts = [*zip(*pairs, strict=True)]
        close(model.score(*texts, **CUT), oracle.predict(pairs, convert_to_tensor=True))
    logits = oracle.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    close(model.score(*texts, use_activation=False, **CUT), logits)
    with pytest.raises(RequestError, match="is a cross-encoder, which scores pairs of texts; use"):
        model.embed("a")


def test_a_generic_tokenizer_gives_no_token_types(encoder, local, tmp_path):
    shutil.copytree(encoder("bert", "ForSequenceClassification", num_labels=1), tmp_path / "model")
    file = tmp_path / "model/tokenizer_config.json"
    config = json.loads(file.read_text())
    del config["model_input_names"]
    file.write_text(json.dumps(config))
    oracle = CrossEncoder(str(file.parent)).predict([("Why?", WORDS)], convert_to_tensor=True)
    close(local(file.parent).score("Why?", WORDS), oracle)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(2, 50))
def test_a_pair_is_cut_as_the_tokenizer_would(encoder, first, second, room):
    tokenizer = Tokenizer.from_file(str(encoder() / "tokenizer.json"))
    tokenizer.enable_truncation(room + 3)
    owners = tokenizer.encode("a" * first, "b" * second).sequence_ids
    assert shares(first, second, room) == (owners.count(0), owners.count(1))


@pytest.fixture
def qwen(tiny_checkpoint, tmp_path):
    """Like Qwen3-Embedding: no head, no `model.` in the names, and an end token after each text."""
    source = shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "source")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    end = "<|im_end|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", None, [(end, 2)])
    tokenizer.save(str(source / "tokenizer.json"))
    config = json.loads((file := source / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"pad_token": "<|endoftext|>", "model_max_length": 180}))
    steps = modules.Pooling(64, "lasttoken"), modules.Normalize()
    return saved(
        source, tmp_path / "model", *steps, prompts={"query": f"Instruct: {WORDS}\nQuery:"}
    )


@pytest.mark.parametrize("templated", [False, True])
def test_a_decoder_pools_its_last_token_and_uses_the_prefix_cache(qwen, local, templated):
    if not templated:  # The released model was saved before the library used chat templates.
        (qwen / "sentence_bert_config.json").unlink()
    model = local(qwen)
    assert not model.real.worker.generates
    for name in None, "query":
        close(model.embed(TEXTS, prompt_name=name, **CUT), expected(qwen, prompt_name=name))
    [warm] = model.call("embed", "new", prompt_name="query")
    [cold] = model.call("embed", "new", prompt_name="query", cache_salt="another")
    assert (warm.num_cached_tokens, cold.num_cached_tokens) == (96 if templated else 64, 0)
    assert warm.outputs == cold.outputs


def test_only_a_pooler_takes_a_decoder_without_its_head(qwen, tmp_path):
    """Both when it loads, and in the check before a download."""
    tensors = [*safe_open(qwen / "model.safetensors", "pt").keys()]
    check(Order(Settings(Config(), {"pooling": {}}), str(qwen), tensors, str(tmp_path)))
    with pytest.raises(ConfigError, match=r"lacks the tensor lm_head\.weight"):
        check(Order(Settings(Config(), {}), str(qwen), tensors, str(tmp_path)))
    with pytest.raises(ConfigError, match=r"lacks the tensor lm_head\.weight"):
        Engine(qwen)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(4))
def test_a_vector_has_the_same_bits_in_any_batch_under_any_policy(encoder, local, seed):
    rng, folder = random.Random(seed), encoder("mpnet", "ForMaskedLM")
    prompts = [random_prompt(rng.choice([1, 7, 32, 33, 120, 200]), n) for n in range(24)]
    model = local(folder)
    alone = torch.cat([model.embed(prompt) for prompt in prompts])

    class Policy:
        def plan(self, view):
            limits = "prefill_token_limit", "max_prefills", "chunk_token_limit"
            order = rng.sample(list(view.prefills), len(view.prefills))
            return StepPlan(prefill_order=order, **{n: rng.choice([None, 3, 90]) for n in limits})

        def observe(self, report):
            steps.append(report.prefill_tokens.values())

    engine, steps = local(folder, threads=2, max_num_batched_tokens=256).real, []
    engine.core.planner.use(Policy(), "the test")
    asked = [
        request(prompt, str(n), pooling="pooling", max_tokens=0, priority=rng.randrange(2))
        for n, prompt in enumerate(prompts)
    ]
    assert [output.pooled for [output] in engine.run(*asked)] == alone.tolist()
    assert max(map(sum, steps)) <= 256 and max(map(len, steps)) > 1


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"position_embedding_type": "alibi"}, "'alibi' is not supported"),
        ("config.json", {"is_decoder": True}, "runs only as an encoder"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode: 'median' is not"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (
            "config_sentence_transformers.json",
            {"default_prompt_name": "x"},
            "not among the prompts",
        ),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(older, local, edit, file, changes, message):
    edit(older / file, **changes)
    with pytest.raises(ConfigError, match=message):
        local(older)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("models.Normalize", "models.LSTM", "models.LSTM is not supported"),
        ("sentence_transformers.models.Pooling", "mine.Pooling", "only Pooling can follow"),
        ("1_Pooling", "../1_Pooling", "outside the model's folder"),
        ("1_Pooling", "gone", "cannot read .*gone/config.json"),
        ("[", "", "not valid JSON"),
    ],
)
def test_a_module_that_cannot_run_is_refused(older, local, old, new, message):
    (older / "modules.json").write_text((older / "modules.json").read_text().replace(old, new))
    with pytest.raises(ConfigError, match=message):
        local(older)


def test_what_an_encoder_cannot_serve_is_refused_at_start_up(encoder, local):
    with pytest.raises(ConfigError, match="has 3 labels, and a reranker must have one"):
        local(encoder("bert", "ForSequenceClassification", num_labels=3))
    with pytest.raises(ConfigError, match="--max-num-batched-tokens 64 is below its 200 tokens"):
        local(encoder(), max_num_batched_tokens=64)
    with pytest.raises(ConfigError, match="--max-model-len 201 exceeds the model's 200 positions"):
        local(encoder("mpnet", "ForMaskedLM"), max_model_len=201)
