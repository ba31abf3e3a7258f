"""What every model family must do."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest

from hookspecs.testing import (
    FakeWorker,
    Server,
    call_hook,
    load_plugin,
    plugin_flags,
    random_prompt,
)
from hookspecs.testing.suites.base import SMALL
from hookspecs.testing.suites.invariance import InvarianceSuite


class ModelSuite(InvarianceSuite):
    """It is found without `--plugins`, matches transformers, and is batch-invariant.

    Override the fixture `model` with a tiny checkpoint of the family.
    """

    tolerance: ClassVar[float] = 0.002
    """The most by which a logprob may differ from transformers' in float32."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model: Path, options: Mapping[str, object]) -> Iterator[Server]:
        with cls._serve(model, options) as server:
            cls._require_own(server.log)
            yield server

    @classmethod
    def _serve(cls, model: Path, options: Mapping[str, object], *flags: str) -> Server:
        """Only a plugin that is given options is named."""
        return Server(
            model, *SMALL, *flags, *(plugin_flags(cls.plugin, **options) if options else [])
        )

    @classmethod
    def _require_own(cls, log: str) -> None:
        assert f"the family from plugin {cls.plugin}," in log, (
            f"other code ran the model; check the claim in pyproject.toml, and reinstall:\n{log}"
        )

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls, model: Path) -> Any:
        """Takes [1, tokens] ids, and gives an object with `logits`."""
        import torch
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def test_two_ranks_match_transformers(
        self, model: Path, options: Mapping[str, object], reference: Any
    ) -> None:
        raw = json.loads((model / "config.json").read_text("utf-8"))
        plugin, worker = load_plugin(self.plugin, **options), FakeWorker()
        family = call_hook(plugin, "host_model_family", worker=worker, raw_config=raw)
        if not family or family.most_ranks % 2:
            pytest.skip("it does not run this model on two ranks")
        with self._serve(model, options, "--tensor-parallel-size=2") as server:
            self.test_its_logprobs_match_transformers(server, reference, 40)

    @pytest.mark.parametrize("length", [1, 40, 150])
    def test_its_logprobs_match_transformers(
        self, server: Server, reference: Any, length: int
    ) -> None:
        import torch

        prompt = random_prompt(length, "reference")
        asked = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": 0, "echo": True}
        [choice] = server.complete(prompt, **asked, return_token_ids=True)["choices"]
        tokens = torch.tensor([*prompt, *choice["token_ids"]])
        with torch.inference_mode():
            rows = reference(tokens[None, :-1]).logits[0].log_softmax(-1)
        found = torch.tensor(choice["logprobs"]["token_logprobs"][1:])
        error = float((found - rows.gather(1, tokens[1:, None])[:, 0]).abs().max())
        assert error < self.tolerance, f"a logprob differs from transformers' by {error:.2g}"
