"""vLLM's command lines, and the mistakes that people make in naming a model."""

import json

import httpx
import pytest
from huggingface_hub import errors

from hookspecs import Config, ConfigError
from host.cli.serve import parse_settings
from host.plugins.settings import build_settings
from host.runtime.launcher import Launcher

pytestmark = pytest.mark.usefixtures("samples")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-tp 2", {"tensor_parallel_size": 2}),
        ("--dtype half", {"dtype": "float16"}),
        ("--max-model-len 32k", {"max_model_len": 32_000}),
        ("--max_model_len=1.5K", {"max_model_len": 1536}),
        ("--max-model-len auto", {}),
        ("--log-level WARNING", {"log_level": "warning"}),
    ],
)
def test_vllm_s_spellings_work(line, expected):
    assert parse_settings(line.split()).config == Config(**expected)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--code-revision main", "--revision pins"),
        ("--trust-remote-code", "is not needed"),
        ("--enable-auto-tool-choice --enable-reasoning", "choice is not.*reasoning is not"),
        ("--kv-cache-memory-bytes=9", "is --kv-cache-tokens here"),
        ("--no-enable-chunked-prefill", "leave it out"),
        ("--kv-disk-path /a", "add --plugins kv_disk"),
    ],
)
def test_another_flag_says_what_to_do(line, advice):
    with pytest.raises(ConfigError, match=advice):
        parse_settings(line.split())


def test_a_keyword_gets_the_same_advice():
    with pytest.raises(ConfigError, match="trust_remote_code is not needed"):
        build_settings({"trust_remote_code": True}, [])


def test_a_flag_wins_over_the_key_in_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs\n")
    assert parse_settings([]).config.api_key == "theirs"
    assert parse_settings(["--api-key", "mine"]).config.api_key == "mine"


def test_a_quoted_number_is_named_as_such_where_a_word_would_do_too(tmp_path):
    (path := tmp_path / "host.toml").write_text('[plugins.all_types]\nshare = "0.5"')
    with pytest.raises(ConfigError, match=r"write 0.5 without quotes"):
        parse_settings(["--config", str(path)])


def refusal(model, *flags):
    with pytest.raises(ConfigError) as raised:
        Launcher(parse_settings([str(model), *flags]))
    return str(raised.value)


def test_an_adapter_is_named_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "a/b"}))
    assert "is a LoRA adapter, not a model; merge it into a/b" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("kind", "status", "ending"),
    [
        (errors.RepositoryNotFoundError, 401, "did you mean owner/model?"),
        (errors.GatedRepoError, 403, "set HF_TOKEN or run `hf auth login`"),
        (errors.HfHubHTTPError, 502, "answered with status 502; did you mean owner/model?"),
    ],
)
def test_the_hub_s_refusal_is_put_in_our_words(monkeypatch, tmp_path, kind, status, ending):
    def download(*_, **__):
        response = httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1"))
        raise kind("A long story. " * 50, response=response)

    (tmp_path / "models--owner--model").mkdir()
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    message = refusal("owner/modle")
    assert message.endswith(ending) and "story" not in message
