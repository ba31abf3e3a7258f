from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pytest

from hookspecs.testing import Server, random_prompt
from hookspecs.testing.suites import ConnectorSuite


class TestConformance(ConnectorSuite):
    plugin = "my_plugin"

    @pytest.fixture(scope="class")
    @classmethod
    def options(cls, tmp_path_factory: pytest.TempPathFactory) -> Mapping[str, object]:
        return {"my_plugin_folder": tmp_path_factory.mktemp("kv")}

    @contextmanager
    def sabotage(self, server: Server, options: Mapping[str, Any]) -> Iterator[None]:
        for file in options["my_plugin_folder"].iterdir():
            file.write_bytes(b"spoilt")
        yield

    def test_a_longer_prompt_loads_the_one_that_it_begins_with(self, server: Server) -> None:
        prompt = random_prompt(200)
        self.prime(server, {"prompt": prompt[:101]})
        server.http.post("/reset_prefix_cache")
        assert server.complete(prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] == 100
