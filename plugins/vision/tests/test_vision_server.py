"""Images through real servers and clients."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from hookspecs.testing import Server, free_port, run_host
from host import LLM
from support.vision import IMAGE, data_url, for_transformers, noise, saved, sign, user

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
URL = data_url(noise(0))
CHAT = [user(noise(0), "What is it?")]
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def folder(tiny_vision):
    return tiny_vision("idefics3").folder


@pytest.fixture(scope="module")
def server(serve, folder):
    flags = "--plugins=vision,anthropic_api", "--allowed-media-domains=127.0.0.1", "--max-images=2"
    return serve(*flags, "--threads=1", model=folder)


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def chat(server, messages=CHAT, **fields):
    body = {"messages": messages, "logprobs": True, "top_logprobs": 3} | GREEDY | fields
    return server.http.post("/v1/chat/completions", json=body)


def for_responses(url):
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    return [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What is it?"}]}]


def for_anthropic(url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return [user({"type": "image", "source": source}, "What is it?")]


def test_every_api_gives_the_same_reply(server):
    client = client_of(server)
    reply = client.chat.completions.create(model="", messages=CHAT, **GREEDY)
    text, length = reply.choices[0].message.content, reply.usage.prompt_tokens
    other = chat(server, [user(noise(1), "What is it?")]).json()
    assert other["usage"]["prompt_tokens"] == length > 3 * 36
    assert other["choices"] != chat(server).json()["choices"]
    encoded = server.metric("media_encoded_total")

    response = client.responses.create(
        model="", input=for_responses(URL), temperature=0, max_output_tokens=6
    )
    assert (response.output_text, response.usage.input_tokens) == (text, length)
    following = client.responses.create(
        model="", input="And?", previous_response_id=response.id, max_output_tokens=1
    )
    assert following.usage.input_tokens_details.cached_tokens > 3 * 36

    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    asked = {"model": "", "messages": for_anthropic(URL)}
    message = messages.create(**asked, max_tokens=6, extra_body={"temperature": 0})
    assert (message.content[0].text, messages.count_tokens(**asked).input_tokens) == (text, length)
    assert server.metric("media_encoded_total") == encoded


@pytest.mark.slow
def test_so_do_host_chat_and_llm(server, folder, tmp_path):
    text = chat(server).json()["choices"][0]["message"]["content"]
    encoded = server.metric("media_encoded_total")
    (file := tmp_path / "my picture.png").write_bytes(saved(noise(0)))
    command = "chat", "--url", server.url, "--temperature=0", "--max-tokens=6"
    given = run_host(*command, "--image", file, input="What is it?\n")
    typed = run_host(*command, input=f"/image '{file}'\nWhat is it?\n")
    assert given.stdout == typed.stdout != run_host(*command, input="What is it?\n").stdout
    assert (given.returncode, server.metric("media_encoded_total")) == (0, encoded)

    with LLM(folder, threads=1) as llm:  # The model's type activates the plugin.
        assert llm.chat(CHAT, **GREEDY)[0].outputs[0].text == text


def test_a_tool_may_return_an_image(server):
    call = {"type": "tool_use", "id": "call_1", "name": "look", "input": {}}
    image = for_anthropic(URL)[0]["content"][:1]
    counts = []
    for content in "", image:
        result = {"type": "tool_result", "tool_use_id": "call_1", "content": content}
        messages = [user("Look."), {"role": "assistant", "content": [call]}, user(result)]
        reply = server.http.post("/v1/messages/count_tokens", json={"messages": messages})
        counts.append(reply.raise_for_status().json()["input_tokens"])
    assert counts[1] > counts[0] + 3 * 36


BROKEN = data_url(saved(noise(0))[:200])


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("chat/completions", {"messages": [*CHAT, user("a", b"no")]}, "messages[1].content[1]: "),
        ("chat/completions", {"messages": CHAT * 3}, "messages[2].content[0]: a request may have"),
        ("responses", {"input": for_responses(BROKEN)}, "input[0].content[0]: the image is broken"),
        (
            "messages",
            {"system": "Be brief.", "messages": for_anthropic(BROKEN), "max_tokens": 1},
            "messages[0].content[0]: the image is broken",
        ),
    ],
)
def test_an_error_names_the_image(server, route, body, words):
    reply = server.http.post(f"/v1/{route}", json=body)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), reply.text


def test_no_other_request_waits_for_an_image_that_is_slow_to_come(server):
    with socket.create_server(("127.0.0.1", 0)) as site, ThreadPoolExecutor() as pool:
        url = f"http://127.0.0.1:{site.getsockname()[1]}/"
        part = {"type": "image_url", "image_url": {"url": url}}
        waiting = pool.submit(chat, server, [user(part, "What is it?")])
        site.settimeout(60)
        with site.accept()[0] as connection:
            assert connection.recv(4096).startswith(b"GET / ")
            expected = chat(server).json()["choices"]
            assert chat(server, [user("Hello")]).is_success and not waiting.done()
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + saved(noise(0)))
        assert waiting.result().json()["choices"] == expected


@pytest.mark.slow
def test_kv_nixl_hands_over_the_same_bits_and_never_for_another_image(tiny_vision):
    folder, channel = tiny_vision("qwen3_5").folder, f"127.0.0.1:{free_port()}"
    flags = "--threads=1", "--plugins=kv_nixl", "--kv-load-failure-policy=fail"
    with (
        Server(folder, *flags, "--nixl-side-channel", channel) as prefill,
        Server(folder, *flags, "--nixl-peers", channel) as decode,
    ):

        def hand_over(messages):
            first = chat(prefill, kv_transfer_params={"do_remote_decode": True}).json()
            return chat(decode, messages, kv_transfer_params=first["kv_transfer_params"]).json()

        assert "error" in hand_over([user(noise(1), "What is it?")])
        reply = hand_over(CHAT)
        assert reply["choices"] == chat(prefill, cache_salt="cold").json()["choices"]
        assert decode.metric("kv_loaded_tokens_total") == reply["usage"]["prompt_tokens"] - 1
        assert decode.metric("media_encoded_total") == 0


@pytest.mark.exhaustive
def test_two_ranks_match_transformers(tiny_vision):
    tiny = tiny_vision("gemma3")
    with Server(tiny.folder, "--threads=1", "--tensor-parallel-size=2") as server:
        [choice] = chat(server, return_token_ids=True, logit_bias={IMAGE: -100}).json()["choices"]
    prompt, pixels = tiny.inputs(*for_transformers(CHAT))
    rows = tiny.logprobs(prompt + choice["token_ids"][:-1], pixels)[len(prompt) - 1 :]
    expected = [float(row[id]) for row, id in zip(rows, choice["token_ids"], strict=True)]
    found = [one["logprob"] for one in choice["logprobs"]["content"]]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@torch.inference_mode()
def test_smolvlm_reads_a_sign_as_transformers_does():
    picture, size = sign("OPEN 24", "red"), {"size": {"longest_edge": 1024}}  # It has three tiles.
    processor = AutoProcessor.from_pretrained(SMOLVLM, **size)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    with Server(SMOLVLM, "--plugins=vision", "--mm-processor-kwargs", json.dumps(size)) as server:

        def ask(question):
            return client_of(server).chat.completions.create(
                model=SMOLVLM, messages=[user(picture, question)], temperature=0, max_tokens=12,
                logprobs=True, extra_body={"return_token_ids": True},
            )  # fmt: skip

        [colour] = ask("What colour is the background?").choices
        [text] = ask(question := "What does the text say?").choices
    chat, _ = for_transformers([user(picture, question)])
    assert "red" in colour.message.content.lower() and "open 24" in text.message.content.lower()
    rendered = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=rendered, images=[picture], return_tensors="pt")
    assert inputs["input_ids"].tolist() == [text.prompt_token_ids]
    ids = torch.tensor([text.prompt_token_ids + text.token_ids])
    logits = model(ids[:, :-1], pixel_values=inputs["pixel_values"]).logits[0]
    rows = logits[-len(text.token_ids) :].log_softmax(-1)
    expected = [float(row[id]) for row, id in zip(rows, text.token_ids, strict=True)]
    assert [one.logprob for one in text.logprobs.content] == pytest.approx(expected, abs=0.01)
