from contextlib import contextmanager

import pytest

from hookspecs.testing.suites import ConnectorSuite


class TestConformance(ConnectorSuite):
    plugin = "kv_disk"

    @pytest.fixture(scope="class")
    @classmethod
    def options(cls, tmp_path_factory):
        return {"kv_disk_path": tmp_path_factory.mktemp("kv")}

    @contextmanager
    def sabotage(self, server, options):
        for file in options["kv_disk_path"].rglob("*.kv"):
            file.write_bytes(b"spoilt")
        yield
