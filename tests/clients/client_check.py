"""`make client-check`: real SDKs and coding agents against a server, in a network namespace.

It needs root and npm, and installs the latest clients in the user's cache folder. The model is tiny
and random, and the sample plugin `puppet` chooses its words.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hookspecs.testing import Server
from support.namespaces import two_machines
from support.reasoner import build_reasoner, call, play

CLIENTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hookhost/client-check")
SDKS = "anthropic", "openai", "openai-agents", "litellm", "langchain-openai", "langchain-anthropic"
AGENTS = "@anthropic-ai/claude-code", "@openai/codex"
CONTEXT = 131_072
THOUGHT = "<think>Let me see.</think>"
PATCH = '*** Begin Patch\n*** Add File: note.txt\n+"å" \\ ok\n*** End Patch\n'


@pytest.fixture(scope="module")
def clients():
    subprocess.run([sys.executable, "-m", "venv", CLIENTS], check=True)
    pip = CLIENTS / "bin/python", "-m", "pip", "install", "-qU"
    subprocess.run([*pip, *SDKS, "pydantic-ai-slim[openai,anthropic]"], check=True)
    npm = "npm", "install", "--ignore-scripts", "--prefix", CLIENTS
    subprocess.run([*npm, *(f"{name}@latest" for name in AGENTS)], check=True)
    return CLIENTS


@pytest.fixture(scope="module")
def serve_as(clients, samples, tiny_checkpoint, tmp_path_factory):
    """This thread, and each process that it starts, can reach nothing but these servers."""
    folder = tmp_path_factory.mktemp("model")
    build_reasoner(tiny_checkpoint, folder, max_position_embeddings=CONTEXT)
    flags = "--plugins=anthropic_api,puppet", "--api-key=key", f"--max-model-len={CONTEXT}"
    with two_machines() as (machine, _), machine.inside():
        yield lambda name: Server(folder, *flags, f"--served-model-name={name}")


@pytest.fixture(scope="module")
def server(serve_as):
    with serve_as("m") as server:
        yield server
        assert server.complaints == []


def run(*command, home, **env):
    env |= {"HOME": str(home), "PATH": os.environ["PATH"]}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run(command, cwd=home, env=env, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_sdk(name, server, home):
    question = play(THOUGHT + call("weather", '{"city": "Åre"}'), THOUGHT + "It is sunny.")
    script = CLIENTS / "bin/python", Path(__file__).with_name("sdks.py")
    output = run(
        *script, name, server.url, question, home=home, LITELLM_LOCAL_MODEL_COST_MAP="True"
    )
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize(
    "name",
    [
        *("anthropic_sdk", "openai_sdk", "agents_sdk responses", "agents_sdk chat_completions"),
        *(
            f"litellm_sdk {provider}"
            for provider in ("hosted_vllm", "openai/responses", "anthropic")
        ),
        *(f"langchain_sdk {api}" for api in ("chat", "responses", "messages")),
        *(f"pydantic_ai_sdk {api}" for api in ("chat", "responses", "messages")),
    ],
)
def test_an_sdk_finishes_a_streamed_tool_round_trip(server, tmp_path, name):
    assert run_sdk(name, server, tmp_path) == [["Åre"], "It is sunny."]


@pytest.mark.parametrize("provider", ["hosted_vllm", "openai", "openai/responses", "anthropic"])
def test_litellm_knows_an_overflow(server, tmp_path, provider):
    _, error = run_sdk(f"litellm_overflow {provider}", server, tmp_path)
    assert error == "ContextWindowExceededError"


def require_reuse(server):
    """On a server that has had one conversation of two requests."""
    first, _ = map(int, re.findall(r", (\d+)\+\d+ tokens", server.log))
    reused = server.metric("prefix_cache_hits_total")
    print(f"The second request reused {reused:.0f} tokens, and the first had {first}.")
    assert reused >= 0.95 * first
    assert server.metric("num_sessions") == 1
    assert server.complaints == []


def test_claude_code_finishes_a_task(serve_as, tmp_path):
    note = tmp_path / "note.txt"
    writing = call("Write", json.dumps({"file_path": str(note), "content": "ok"}))
    task = play(THOUGHT + writing, "Written.")
    claude = "node", CLIENTS / "node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs"
    with serve_as("m") as server:
        names = "MODEL", "DEFAULT_HAIKU_MODEL", "DEFAULT_SONNET_MODEL", "DEFAULT_OPUS_MODEL"
        env = {f"ANTHROPIC_{name}": "m" for name in names}
        env |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": "key"}
        env |= {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT)}
        output = run(*claude, "-p", task, "--permission-mode=acceptEdits", home=tmp_path, **env)
        assert (output.strip(), note.read_text()) == ("Written.", "ok")
        require_reuse(server)


@pytest.mark.parametrize(
    ("model", "tool", "arguments"),
    [
        # Under the name of one of OpenAI's models, Codex offers that model's tools.
        ("m", "exec_command", {"cmd": """printf '%s\\n' '"å" \\ ok' > note.txt"""}),
        ("gpt-5.5", "apply_patch", {"input": PATCH}),
        ("gpt-5.6-sol", "exec", {"input": f"await tools.apply_patch({json.dumps(PATCH)})"}),
    ],
)
def test_codex_finishes_a_task(serve_as, tmp_path, model, tool, arguments):
    task = play(THOUGHT + call(tool, json.dumps(arguments, ensure_ascii=False)), "Written.")
    codex = CLIENTS / "node_modules/.bin/codex", "exec", "--skip-git-repo-check"
    with serve_as(model) as server:
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(
            f'model = "{model}"\nmodel_provider = "hookhost"\nmodel_context_window = {CONTEXT}\n'
            f'[model_providers.hookhost]\nname = "hookhost"\nbase_url = "{server.url}/v1"\n'
            'env_key = "HOOKHOST_KEY"\n'
        )
        output = run(*codex, "--sandbox=workspace-write", task, home=tmp_path, HOOKHOST_KEY="key")
        assert output.strip() == "Written."
        assert (tmp_path / "note.txt").read_text("utf-8") == '"å" \\ ok\n'
        require_reuse(server)
