"""The routes and `LLM`, through real processes."""

import base64
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from hookspecs import RequestError
from hookspecs.testing import Server, random_prompt, wait_until
from hookspecs.testing.suites import PoolerSuite
from host import LLM

TEXTS = ["The quick brown fox", "naps", "Why does a lazy dog nap at 13?"]
LONG = "word " * 100
FLAGS = "--threads=1", "--admin", "--max-num-seqs=4", "--max-queued-requests=60", "--api-key=key"


@pytest.fixture(scope="module")
def shared(serve, encoder):
    return serve(*FLAGS, model=encoder())


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def embed(server, input, **fields):
    reply = post(server, "/v1/embeddings", input=input, **fields)
    return np.array([one["embedding"] for one in reply["data"]])


class TestConformance(PoolerSuite):
    plugin, causal = "pooling", False

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, shared):
        return shared

    def pool(self, server, prompt):
        return embed(server, prompt).tolist()

    # It needs a second server. test_folders.py covers threads.
    @pytest.mark.slow
    def test_chunks_and_threads_change_no_bit(self, encoder, alone):
        with Server(encoder(), "--threads=2") as other:
            super().test_chunks_and_threads_change_no_bit(other, alone)


def test_the_openai_client_gets_what_the_engine_computes(shared, encoder, local):
    client = openai.OpenAI(base_url=f"{shared.url}/v1", api_key="key")
    name = client.models.list().data[0].id
    reply = client.embeddings.create(model=name, input=TEXTS * 20)
    assert [one.embedding for one in reply.data] == local(encoder()).embed(TEXTS).tolist() * 20
    assert [one.index for one in reply.data] == list(range(60))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (name, 980, 980)
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="text-embedding-3-small", input="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").embeddings.create(model=name, input="a")
    assert "Loading plugin pooling" in shared.log and not shared.complaints


def test_every_form_of_input_and_output(shared):
    ids = post(shared, "/tokenize", prompt=TEXTS[0])["tokens"]
    [vector] = embed(shared, TEXTS[0])
    for form in ids, [ids], [TEXTS[0], ids]:
        assert (embed(shared, form) == vector).all()
    [text] = embed(shared, TEXTS[0], encoding_format="base64")
    assert (np.frombuffer(base64.b64decode(text), "<f4") == vector).all()
    for fields, kept in ({"dimensions": 8}, vector[:8]), ({"normalize": True}, vector):
        np.testing.assert_allclose(
            embed(shared, ids, **fields)[0], kept / np.linalg.norm(kept), 1e-6
        )
    assert (embed(shared, TEXTS[0], add_special_tokens=False) == embed(shared, ids[1:-1])).all()


def test_truncation_keeps_the_special_tokens(shared):
    assert (embed(shared, LONG, truncate_prompt_tokens=6) == embed(shared, "word")).all()
    assert (embed(shared, [0, 5, 6], truncate_prompt_tokens=2) == embed(shared, [0, 5])).all()
    for text, keep in (LONG, -1), (LONG, 999), (LONG * 2000, -1):
        reply = post(shared, "/v1/embeddings", input=text, truncate_prompt_tokens=keep)
        assert reply["usage"]["prompt_tokens"] == 200


def test_rerank_orders_what_score_gives(shared):
    scores = [one["score"] for one in post(shared, "/score", text_1="naps", text_2=TEXTS)["data"]]
    assert scores[1] == pytest.approx(1) and len(set(scores)) == 3
    paired = post(shared, "/v1/score", queries=["naps"] * 3, documents=TEXTS)["data"]
    assert [one["score"] for one in paired] == scores
    best = [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(scores)[::-1]
    ]
    assert post(shared, "/v1/rerank", query="naps", documents=TEXTS)["results"] == best
    fields = {"query": "naps", "documents": [{"text": text} for text in TEXTS]}
    assert post(shared, "/v2/rerank", top_n=2, **fields)["results"] == best[:2]
    bare = post(shared, "/rerank", top_n=1, return_documents=False, **fields)["results"]
    assert bare == [{"index": 1, "relevance_score": scores[1]}]


@pytest.mark.parametrize(
    ("path", "body", "field", "message"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "input", "200 tokens, but input[1] has 402 tok"),
        ("/v1/embeddings", {"input": [5] * 201}, "input", "set truncate_prompt_tokens to -1"),
        ("/v1/embeddings", {"input": " " * 200_000}, "input", "has 200000 characters"),
        ("/v1/embeddings", {"input": [[5], [259]]}, "input", "input[1]: token 259 is outside"),
        ("/v1/embeddings", {"input": [[5], []]}, "input", "input[1] is empty"),
        ("/v1/embeddings", {"input": []}, "input", "empty list"),
        ("/v1/embeddings", {"input": ["a", 5]}, "input", "mixes token ids"),
        ("/v1/embeddings", {"input": [-1]}, "input", ">= 0"),
        ("/v1/embeddings", {"input": ["a"] * 65}, "input", "takes 64 at once"),
        ("/v1/embeddings", {}, "input", "required"),
        ("/v1/embeddings", {"messages": []}, "messages", "send input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "dimensions", "vectors have 48"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions", ">= 1"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ("/v1/embeddings", {"input": "a", "mine": "a" * 20_000}, None, "unknown fields take"),
        ("/v1/rerank", {"query": LONG, "documents": ["a"]}, "query", "query[0] has 402"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents", "empty list"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_2", "2 queries for 3"),
        ("/score", {"text_1": [], "text_2": "c"}, "text_2", "0 queries for 1"),
        ("/score", {"text_1": "a"}, "documents", "either documents or text_2"),
        ("/v1/completions", {"prompt": "a"}, "model", "use /v1/embeddings"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}]},
            "model",
            "host s",
        ),
        ("/v1/responses", {"input": "a"}, "model", "cannot generate text"),
        *(
            ("/v1/embeddings", {"input": "a", field: keep}, field, message)
            for field in ["truncate_prompt_tokens"]
            for keep, message in [(0, "would keep nothing"), (2, "beside the 2 special tokens")]
        ),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(shared, path, body, field, message):
    reply = shared.http.post(path, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, field) and message in error["message"]
    assert (error["code"] == "context_length_exceeded") == ("context length" in error["message"])


def test_a_client_that_leaves_aborts_its_inputs(shared):
    shared.http.post("/pause?mode=wait").raise_for_status()
    try:
        with ThreadPoolExecutor() as threads:
            body = {"input": TEXTS * 10}
            call = threads.submit(shared.http.post, "/v1/embeddings", json=body, timeout=1)
            wait_until(lambda: shared.metric("num_requests_waiting") == 8, 30)
        assert isinstance(call.exception(), httpx.TimeoutException)
        wait_until(lambda: not shared.metric("num_requests_waiting"), 30)
    finally:
        shared.http.post("/resume")


def test_llm_embeds_and_reranks_with_a_chat_model_which_still_generates(tiny_checkpoint, local):
    vectors = local(tiny_checkpoint()).embed(TEXTS)
    with LLM(tiny_checkpoint(), plugins=["pooling"], threads=1) as llm:
        outputs = llm.embed(np.array(TEXTS))
        assert [one.outputs.embedding for one in outputs] == vectors.tolist()
        assert llm.embed(outputs[1].prompt_token_ids)[0].outputs == outputs[1].outputs
        [best] = llm.rerank("naps", TEXTS, top_n=1)
        assert (best.index, best.document) == (1, "naps")
        assert llm.score("naps", TEXTS)[1].outputs.score == best.relevance_score
        assert llm.embed([]) == llm.rerank("naps", []) == []
        assert len(llm.generate("a", max_tokens=3, ignore_eos=True)[0].outputs[0].token_ids) == 3
        with pytest.raises(RequestError, match="did you mean dimensions"):
            llm.embed("a", dimension=3)
        with pytest.raises(RequestError, match="half of a surrogate pair"):
            llm.embed("\ud800")


@pytest.mark.slow
def test_two_ranks_pool_every_row_of_a_decoder(tiny_checkpoint, tmp_path, local, edit):
    for file in tiny_checkpoint().iterdir():
        (tmp_path / file.name).symlink_to(file)
    kinds = '"type": "sentence_transformers.models'
    listed = f'[{{"path": "", {kinds}.Transformer"}}, {{"path": "mean", {kinds}.Pooling"}}]'
    (tmp_path / "modules.json").write_text(listed)
    (tmp_path / "mean").mkdir()
    edit(tmp_path / "mean/config.json", pooling_mode="mean")
    prompts = [random_prompt(length) for length in (40, 700, 3)]
    with LLM(tmp_path, plugins=["pooling"], threads=1, tensor_parallel_size=2) as llm:
        vectors = [one.outputs.embedding for one in llm.embed(prompts)]
    np.testing.assert_allclose(vectors, local(tmp_path).embed(prompts), atol=1e-5)
