"""Variants in `LLM`, and beside plugins that were written before there were any."""

import asyncio

import pytest

from hookspecs import RequestError
from host import LLM
from host.runtime.plugin_backend import PluginBackend
from support import random_prompt, request
from support.adapters import save_adapter


def test_llm_picks_an_adapter_and_a_connector_for_api_1_0_gives_it_no_kv(
    samples, tiny_checkpoint, tmp_path
):
    model = tiny_checkpoint(num_hidden_layers=2)
    first, second = (save_adapter(model, tmp_path / str(seed), seed) for seed in range(2))
    plugins = "lora", "faulty_connector"
    with LLM(model, plugins=plugins, lora_modules=[f"a={first}"], threads=1) as llm:

        def ask(name):
            llm.reset_prefix_cache()
            [result] = llm.generate(random_prompt(40), model=name, max_tokens=2, seed=1, logprobs=1)
            return result.outputs[0].logprobs, result.num_cached_tokens

        adapted, base = ask("a"), ask(None)
        assert adapted[0] != base[0] and adapted[1] == base[1] == 0
        assert (ask(str(model)), ask("a")) == ((base[0], 39), adapted)

        llm.load_lora_adapter("b", second)
        llm.unload_lora_adapter("a")
        assert ask("b")[0] not in (adapted[0], base[0])
        with pytest.raises(RequestError, match="'a' is not served here"):
            llm.chat([{"role": "user", "content": "Hi"}], model="a")


def test_another_engine_is_never_given_a_variant(tmp_path):
    async def ask():
        await anext(
            PluginBackend("other", None, tmp_path).generate(request([5], variant="a"), print)
        )

    with pytest.raises(RequestError, match="plugin other serves no variants") as caught:
        asyncio.run(ask())
    assert caught.value.status == 400
