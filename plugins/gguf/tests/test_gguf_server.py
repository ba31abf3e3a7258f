import subprocess
import sys

import pytest

from hookspecs.testing import random_prompt


@pytest.fixture(scope="module")
def file(draft, tmp_path_factory):
    return draft().write(tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", "Q8_0")


def test_a_file_alone_answers_a_chat(serve, file):
    server = serve("--threads", "1", model=file)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": True}
    usage = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (21, 4)
    assert not server.complaints


def test_the_launcher_does_not_import_torch():
    code = "import sys, hookhost_gguf.source, hookhost_gguf.hub; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_two_ranks_agree_with_one(serve, file):
    def logprobs(*flags):
        server = serve("--threads", "1", *flags, model=file)
        reply = server.complete(random_prompt(20), max_tokens=1, echo=True, logprobs=0)
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:20]

    assert logprobs("--tensor-parallel-size", "2") == pytest.approx(logprobs(), abs=0.2)
