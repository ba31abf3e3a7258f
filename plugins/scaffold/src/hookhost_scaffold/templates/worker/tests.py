from fastapi import FastAPI
from fastapi.testclient import TestClient

from hookspecs.testing import FakeApi, FakeWorker, call_hook, load_plugin
from hookspecs.testing.suites import WorkerSuite


class TestConformance(WorkerSuite):
    plugin = "my_plugin"


def test_the_route_gives_each_rank_s_peak() -> None:
    with FakeWorker(rank=0) as first, FakeWorker(rank=1) as second:
        # As in a server, each process has an instance of its own.
        for worker in first, second:
            call_hook(load_plugin("my_plugin"), "host_worker_init", worker=worker)
        app, api = FastAPI(), FakeApi(workers=[first, second])
        app.include_router(call_hook(load_plugin("my_plugin"), "host_routes", api=api))
        ranks = TestClient(app).get("/my_plugin/memory").json()
    assert [rank["rank"] for rank in ranks] == [0, 1]
    assert all(rank["peak_bytes"] > 2**20 for rank in ranks)
