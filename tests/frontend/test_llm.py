import asyncio
import subprocess
import sys

import numpy as np
import psutil
import pytest

from hookspecs import ConfigError, EngineError, RequestError
from host import LLM, SamplingParams, StructuredOutputs


@pytest.fixture(scope="module")
def llm(tiny_checkpoint, samples):
    with LLM(tiny_checkpoint(), plugins=["shortest_first"], chunk=2, max_model_len=64) as llm:
        yield llm


def test_it_answers_as_a_server_does(llm, serve):
    settings = {"n": 2, "seed": 3, "max_tokens": 9, "logprobs": 1, "prompt_logprobs": 1}
    results = llm.generate(["abc", [7, 8]], SamplingParams(**settings))
    choices = serve().complete(["abc", [7, 8]], return_token_ids=True, **settings)["choices"]
    outputs = [output for result in results for output in result.outputs]
    for output, choice in zip(outputs, choices, strict=True):
        assert (output.text, output.token_ids) == (choice["text"], choice["token_ids"])
        own = [odds[id].logprob for id, odds in zip(output.token_ids, output.logprobs, strict=True)]
        assert own == choice["logprobs"]["token_logprobs"]
    assert (
        results[1].prompt_logprobs[1][8].logprob == choices[2]["prompt_logprobs"][1]["8"]["logprob"]
    )


def test_chat_runs_to_the_end_of_the_context_inside_an_event_loop(llm):
    async def notebook_cell():
        return llm.chat([{"role": "user", "content": "hi"}], ignore_eos=True, priority=1)

    [result] = asyncio.run(notebook_cell())
    assert len(result.prompt_token_ids) + len(result.outputs[0].token_ids) == 64


def test_a_constraint_lifts_the_default_limit(llm):
    text = "a reply of more than sixteen tokens"
    constraint = StructuredOutputs(choice=[text])
    [completed] = llm.generate("a", structured_outputs=constraint)
    [chatted] = llm.chat([{"role": "user", "content": "a"}], structured_outputs=constraint)
    assert completed.outputs[0].text == chatted.outputs[0].text == text
    assert len(llm.generate("a", ignore_eos=True)[0].outputs[0].token_ids) == 16


def test_mistakes_raise_and_do_no_harm(llm):
    with pytest.raises(RequestError, match="temperature"):
        llm.generate("a", temperature=-1)
    with pytest.raises(RequestError, match="64 tokens"):
        llm.generate(["a", "a" * 100])
    with pytest.raises(ConfigError, match="did you mean max_model_len"):
        LLM(max_model_length=5)
    with pytest.raises(ConfigError, match="port is an option of the server"):
        LLM(port=1)
    with pytest.raises(RequestError, match="temprature"):
        llm.generate("a", temprature=1)
    with pytest.raises(RequestError, match="surrogate"):
        llm.generate("\ud800")
    assert llm.generate(np.array([5, 6]), top_p=np.float64(0.5))[0].prompt_token_ids == [5, 6]
    assert llm.generate([]) == []
    assert len(llm.generate([5, 6], max_tokens=1)) == 1


def test_prompts_may_be_dicts_and_the_one_that_is_too_long_is_named(llm):
    results = llm.generate([{"prompt_token_ids": [5, 6]}, {"prompt": "a"}], max_tokens=1)
    assert [(one.prompt, one.prompt_token_ids) for one in results] == [(None, [5, 6]), ("a", [67])]
    with pytest.raises(RequestError, match="prompt 1 of 3"):
        llm.generate(["a", "a" * 60, "a"], max_tokens=9)
    with pytest.raises(RequestError, match=r"extensions=\{'bend'"):
        llm.generate("a", bend=1)


@pytest.mark.parametrize("wanted", [True, False])
def test_a_terminal_shows_progress(llm, capsys, monkeypatch, wanted):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    llm.generate(["a", "b"], max_tokens=1, use_tqdm=wanted)
    assert ("2/2" in capsys.readouterr().err) == wanted


def test_chat_takes_tools_and_the_logprobs_mode_applies_to_any_settings(tiny_checkpoint):
    tools = [{"type": "function", "function": {"name": "ring"}}]
    with LLM(tiny_checkpoint(), threads=1, logprobs_mode="processed_logprobs") as llm:
        [called] = llm.chat([{"role": "user", "content": "a"}], tools=tools, tool_choice="required")
        [scored] = llm.generate("a", SamplingParams(top_k=1, logprobs=0, max_tokens=1))
    assert called.outputs[0].tool_calls[0]["function"] == {"name": "ring", "arguments": "{}"}
    assert [one.logprob for one in scored.outputs[0].logprobs[0].values()] == [0]


def test_closing_ends_the_engine(tiny_checkpoint):
    before = psutil.Process().children()
    llm = LLM(tiny_checkpoint(), ops="reference")
    assert len(llm.generate("a", max_tokens=3, ignore_eos=True)[0].outputs[0].token_ids) == 3
    llm.close()
    llm.close()
    assert psutil.Process().children() == before
    with pytest.raises(EngineError, match="closed"):
        llm.generate("a")


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_no_close(tiny_checkpoint, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom host import LLM\nllm = LLM(sys.argv[1])\n"
        "print(llm.generate('abc', max_tokens=1)[0].prompt_token_ids)"
    )
    result = subprocess.run(
        [sys.executable, script, tiny_checkpoint()], capture_output=True, timeout=120
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"[67, 68, 69]\n", b"")
