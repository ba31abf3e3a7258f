"""What every plugin that reads a weight format must do."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import pytest

from hookspecs.testing import Server, random_prompt
from hookspecs.testing.suites.base import SMALL
from hookspecs.testing.suites.invariance import InvarianceSuite


class CheckpointSuite(InvarianceSuite):
    """It is found without `--plugins`, gives the model's weights, and is batch-invariant.

    Override the fixture `model` with a tiny model in the format, and `dequantized` with a plain
    safetensors folder that holds the same values in float32.
    """

    tolerance: ClassVar[float] = 0.05
    """The most by which logprobs may differ on average. The host rounds a matmul's inputs."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model: Path) -> Iterator[Server]:
        with Server(model, *SMALL) as server:
            assert f"Loading plugin {cls.plugin} " in server.log, f"no claim matched:\n{server.log}"
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def plain_logprobs(cls, dequantized: Path) -> list[float]:
        with Server(dequantized, *SMALL, "--dtype=float32") as plain:
            return _logprobs(plain)

    def test_its_logprobs_match_the_dequantized_model_s(
        self, server: Server, plain_logprobs: list[float]
    ) -> None:
        errors = [abs(a - b) for a, b in zip(_logprobs(server), plain_logprobs, strict=True)]
        assert (mean := sum(errors) / len(errors)) < self.tolerance, f"they differ by {mean:.2g}"

    def test_two_ranks_match_the_dequantized_model(
        self, model: Path, plain_logprobs: list[float]
    ) -> None:
        with Server(model, *SMALL, "--tensor-parallel-size=2") as server:
            self.test_its_logprobs_match_the_dequantized_model_s(server, plain_logprobs)


def _logprobs(server: Server) -> list[float]:
    reply = server.complete(random_prompt(100, "format"), max_tokens=0, echo=True, logprobs=0)
    return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
