"""What the suites share: the plugin under test, and a plain server's answers to compare with."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import pytest

from hookspecs.testing import Server, plugin_flags, random_prompt

PROMPTS = [random_prompt(length, "suite") for length in (700, 2, 33, 34, 64, 150, 300, 500)]
"""Some end at a block's edge. Together they overfill the cache of `SMALL`."""
ASKED = {"max_tokens": 12, "seed": 1, "logprobs": 2, "ignore_eos": True}
SMALL = "--threads=1", "--kv-cache-tokens=1536"


class Suite:
    plugin: ClassVar[str]
    """The name of its entry point."""

    @pytest.fixture(scope="class")
    @classmethod
    def options(cls) -> Mapping[str, object]:
        """The plugin's options. Override this fixture to give it some."""
        return {}


class ServerSuite(Suite):
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny_checkpoint: Callable[..., Path]) -> Path:
        """Override this fixture for another family."""
        return tiny_checkpoint()

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model: Path, options: Mapping[str, object]) -> Iterator[Server]:
        """Override this fixture to bring your own. A connector's needs `--admin`."""
        with Server(model, *SMALL, "--admin", *plugin_flags(cls.plugin, **options)) as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls, model: Path) -> list[Any]:
        """For each of `PROMPTS`, the answer of a server without plugins."""
        return _plain_answers(model)


def answers(reply: Mapping[str, Any]) -> list[Any]:
    return [(choice["text"], choice["logprobs"]) for choice in reply["choices"]]


def require_no_error(log: str) -> None:
    """The host survives a plugin's exceptions, and so hides them from clients."""
    assert " ERROR " not in log, f"the server logged an error:\n{log}"


@cache
def _plain_answers(model: Path) -> list[Any]:
    with Server(model, *SMALL) as plain:
        return answers(plain.complete(PROMPTS, **ASKED))
