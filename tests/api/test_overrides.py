"""A server whose tokenizer, template, key and defaults are not those of the tiny model."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from hookspecs.testing import Server, run_host

START, SPACED_A, SPACED_B = 1, 6, 7
HELLO = [{"role": "user", "content": "a"}]
CHAT = "/v1/chat/completions"


def choice(server, prompt="ab", **fields):
    return server.complete(prompt, seed=0, return_token_ids=True, **fields)["choices"][0]


def save_sentencepiece(folder):
    """As after training: it puts BOS in front of a text, and EOS behind it."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]))
    backend.add_special_tokens(pieces[:3])
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    ends = [("<s>", 1), ("</s>", 2)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    backend.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def server(tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    model = shutil.copytree(tiny_checkpoint(), folder / "model")
    defaults = {"presence_penalty": 2, "frequency_penalty": 1, "stop_strings": ["b b"]}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    save_sentencepiece(folder)
    template = "{% for m in messages %}\r\n{{ m.content }} b{% endfor %}\r\n"
    (folder / "chat.jinja").write_bytes(template.encode("utf-8-sig"))
    flags = f"--tokenizer={folder}", f"--chat-template={folder}/chat.jinja", "--threads=1"
    flags += "-tp", "1", "--dtype=half", "--max_model_len=1k", "--log-level=DEBUG", "--admin"
    flags += "--gpu-memory-utilization=0.9", "--logprobs-mode=processed_logprobs"
    with Server(model, *flags, env={"VLLM_API_KEY": "key"}) as server:
        server.http.headers["Authorization"] = "Bearer key"
        yield server


def test_the_flags_apply(server):
    config = server.http.get("/server_info").json()["config"]
    assert (config["dtype"], config["max_model_len"]) == ("float16", 1000)
    assert "--gpu-memory-utilization has no effect on a CPU" in server.log
    assert server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == [6, 7]
    only = {"top_k": 1, "max_tokens": 1, "logprobs": 0}
    assert choice(server, **only)["logprobs"]["token_logprobs"] == [0]
    raw = choice(server, **only, logprobs_mode="raw_logprobs")
    assert raw["logprobs"]["token_logprobs"][0] < 0


def test_the_key_comes_from_the_environment_for_host_chat_too(server, monkeypatch):
    assert server.http.get("/version", headers={"Authorization": ""}).status_code == 401
    monkeypatch.setenv("HOOKHOST_API_KEY", "key")
    result = run_host("chat", "--url", server.url, "--max-tokens", 1, input="a\n")
    assert result.returncode == 0, result.stderr


def test_the_model_s_penalties_and_stop_strings_apply(server):
    free = {"ignore_eos": True, "stop": [], "temperature": 0, "max_tokens": 40}
    penalized = choice(server, **free, presence_penalty=2, frequency_penalty=1)
    plain = choice(server, **free, presence_penalty=0, frequency_penalty=0)
    assert choice(server, **free) == penalized != plain
    assert choice(server, logit_bias={SPACED_B: 100})["stop_reason"] == "b b"
    assert "presence_penalty" in server.log


def test_a_chat_reply_begins_without_a_space_and_a_completion_with_one(server):
    fields = {"logit_bias": {SPACED_A: 100}, "max_tokens": 2}
    reply = server.http.post(CHAT, json={"messages": HELLO} | fields).json()
    assert reply["choices"][0]["message"]["content"] == "a a"
    assert choice(server, "b", **fields)["text"] == " a a"


def test_a_prompt_does_not_end_with_eos(server):
    assert choice(server, "a b")["prompt_token_ids"] == [START, SPACED_A, SPACED_B]
