"""Adapters through real servers, clients and `LLM`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from hookspecs.testing import Server, free_port, only_error, random_prompt, run_host, wait_until
from support import events
from support.adapters import save_adapter

ASKED = {"max_tokens": 8, "seed": 1, "logprobs": 2, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return tiny_checkpoint(num_hidden_layers=2)


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    return [save_adapter(model, tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def server(serve, model, folders, tmp_path_factory):
    return serve(
        *("--threads=1", "--served-model-name=base", "--tensor-parallel-size=2", "--admin"),
        *(
            "--plugins=lora,kv_disk,speculate,anthropic_api",
            f"--kv-disk-path={tmp_path_factory.mktemp('kv')}",
        ),
        *("--lora-modules", f"first={folders[0]}", f"org/sécond={folders[1]}"),
        model=model,
    )


def load(server, name, path, **more):
    body = {"lora_name": name, "lora_path": str(path), **more}
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def answer(server, model, prompt="Hello", **fields):
    """The choices, and the tokens that were not computed."""
    reply = server.complete(prompt, model=model, **ASKED | fields)
    assert reply["model"] == model
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_client_lists_adapters_and_picks_one_on_every_route(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    parents = {one.id: getattr(one, "parent", None) for one in client.models.list()}
    assert parents == {"base": None, "first": "base", "org/sécond": "base"}
    assert client.models.retrieve("org/sécond").parent == "base"

    texts = set()
    for name in parents:
        chat = client.chat.completions.create(
            model=name, messages=CHAT, max_tokens=16, temperature=0
        )
        response = client.responses.create(
            model=name, input="Hi", max_output_tokens=16, temperature=0
        )
        assert (chat.model, chat.choices[0].message.content) == (name, response.output_text)
        asked = {"model": name, "messages": CHAT, "max_tokens": 16, "temperature": 0}
        message = server.http.post("/v1/messages", json=asked).json()
        assert message["content"][0]["text"] == response.output_text
        assert response.model == message["model"] == name
        assert server.http.post("/tokenize", json={"model": name, "prompt": "a"}).is_success
        texts.add(response.output_text)
    assert len(texts) == 3
    with pytest.raises(openai.NotFoundError, match=r"'frist' is not served here.*'first'"):
        client.completions.create(model="frist", prompt="Hi", stream=True)


def test_a_mixed_batch_gives_each_its_own_bits(server):
    names = ["base", "first", "org/sécond"] * 2
    alone = [answer(server, name) for name in names]
    server.http.post("/pause")
    with ThreadPoolExecutor(len(names)) as pool:
        together = pool.map(lambda name: answer(server, name), names)
        wait_until(lambda: server.metric("num_requests_waiting") == len(names))
        server.http.post("/resume")
        assert list(together) == alone


def test_no_kv_crosses_adapters_when_a_name_is_used_again(server, folders):
    prompt = random_prompt(70)
    first, second, base = (answer(server, name, prompt) for name in ("first", "org/sécond", "base"))
    assert [cached for _, cached in (first, second, base)] == [0, 0, 0]
    for from_disk in False, True:
        for folder, (choices, _) in zip(folders, (first, second), strict=True):
            assert load(server, "reused", folder, load_inplace=True).is_success
            if from_disk:
                wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)
                server.http.post("/reset_prefix_cache")
            assert answer(server, "reused", prompt) == (choices, 64)
    assert server.metric("kv_loaded_tokens_total") == 128
    assert unload(server, "reused").is_success


def test_a_running_request_finishes_with_the_adapter_that_it_began_with(server, model, tmp_path):
    assert load(server, "brief", save_adapter(model, tmp_path, 7)).is_success
    body = {"model": "brief", "prompt": "Hi", "stream": True} | ASKED | {"max_tokens": 300}

    def tokens(lines):
        choices = [event["choices"][0] for event in events(lines)]
        return [one for choice in choices for one in choice["logprobs"]["token_logprobs"]]

    expected = tokens(server.http.post("/v1/completions", json=body).iter_lines())
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        server.http.post("/pause?mode=keep")
        assert server.metric("num_requests_running") == 1
        assert load(server, "brief", save_adapter(model, tmp_path, 8), load_inplace=True).is_success
        assert unload(server, "brief").is_success
        assert server.http.post("/v1/completions", json=body).status_code == 404
        server.http.post("/resume")
        assert tokens(stream.iter_lines()) == expected


def test_a_refusal_says_why_and_changes_nothing(server, folders, tiny_checkpoint, tmp_path):
    before = server.http.get("/v1/models").json(), answer(server, "first")
    other = save_adapter(tiny_checkpoint(num_hidden_layers=2, intermediate_size=96), tmp_path)
    for response, status, reason in [
        (load(server, "first", folders[1]), 400, "set load_inplace"),
        (load(server, "first", other, load_inplace=True), 400, "for another model"),
        (load(server, "base", folders[1]), 400, "is the model's name"),
        (load(server, "", folders[1]), 400, "1 to 256 characters"),
        (load(server, "new", tmp_path / "absent"), 400, "does not exist"),
        (load(server, 5, folders[1]), 400, "lora_name"),
        (unload(server, "base"), 404, "no adapter 'base'"),
    ]:
        assert (response.status_code, reason in response.json()["error"]["message"]) == (
            status,
            True,
        )
    assert (server.http.get("/v1/models").json(), answer(server, "first")) == before
    assert server.complaints == []


@pytest.mark.slow
def test_a_bad_adapter_stops_the_start_with_one_line(model, tiny_checkpoint, tmp_path):
    other = save_adapter(tiny_checkpoint(num_hidden_layers=2, intermediate_size=96), tmp_path)
    for path, reason in {other: "for another model", tmp_path / "absent": "does not exist"}.items():
        error = only_error(
            run_host("serve", model, "--port=0", "--plugins=lora", f"--lora-modules=a={path}")
        )
        assert "the adapter 'a'" in error and reason in error


@pytest.mark.slow
def test_kv_nixl_transfers_only_between_equal_adapters(model, folders):
    address, prompt = f"127.0.0.1:{free_port()}", random_prompt(70)

    def start(modules, *flags):
        flags += "--threads=1", "--served-model-name=base", "--plugins=lora,kv_nixl"
        return Server(model, *flags, "--lora-modules", *modules, env={"UCX_TLS": "tcp"})

    with (
        start([f"a={folders[0]}"], f"--nixl-side-channel={address}", "-tp", "2") as prefill,
        start(
            [f"a={folders[1]}", f"b={folders[0]}"],
            f"--nixl-peers={address}",
            "--kv-load-failure-policy=recompute",
        ) as decode,
    ):
        for name, loaded in {"a": 0, "base": 0, "b": 69}.items():
            export = {"do_remote_decode": True}
            reply = prefill.complete(prompt, model="a", max_tokens=1, kv_transfer_params=export)
            params = reply["kv_transfer_params"]
            assert answer(decode, name, prompt, kv_transfer_params=params)[1] == loaded
        assert load(decode, "c", folders[0]).status_code == 404  # It has no --admin.


@pytest.mark.exhaustive
def test_a_trained_adapter_matches_peft_on_released_weights():
    script = Path(__file__).parents[1] / "measure_accuracy.py"
    subprocess.run([sys.executable, script, "--seconds=4", "--prompts=2"], check=True)
