import torch

from hookspecs.testing import Server, call_hook, load_plugin, make_request
from hookspecs.testing.suites import PoolerSuite


class TestConformance(PoolerSuite):
    plugin = "my_plugin"

    def pool(self, server: Server, prompt: list[int]) -> object:
        reply = server.http.post("/my_plugin/pool", json={"prompt": prompt})
        return reply.raise_for_status().json()


def test_it_gives_the_mean_of_the_rows() -> None:
    pooler = call_hook(load_plugin("my_plugin"), "host_pooler")
    hidden = torch.tensor([[1.0, 2.0], [3.0, 6.0]])
    assert pooler.pool(make_request([5, 6]), hidden).tolist() == [2, 4]
