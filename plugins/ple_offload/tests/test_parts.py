"""The plugin without an engine."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hookhost_ple_offload.sources import locate
from hookhost_ple_offload.storage import ENTRY_BYTES, RowCache
from hookspecs import TableSpec
from hookspecs.testing.suites import WorkerSuite


class TestConformance(WorkerSuite):
    plugin = "ple_offload"

    @pytest.fixture
    def tables(self, tmp_path):
        save_file({"table": torch.ones(100, 8)}, file := tmp_path / "model.safetensors")
        shape = {"rows": 100, "width": 8, "dtype": torch.float32, "max_rows_per_step": 16}
        return [TableSpec(name="table", tensors=[(file, "table")], **shape)]


@pytest.mark.parametrize("metadata", [None, {"shape": "any text"}])
def test_a_file_s_metadata_is_not_read_as_a_tensor(tmp_path, metadata):
    entry = {"dtype": "F32", "shape": [3, 2], "data_offsets": [0, 24]}
    header = json.dumps({"__metadata__": metadata, "table": entry}).encode()
    file = tmp_path / "model.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(24))
    assert load_file(file)["table"].shape == (3, 2)
    assert locate([(file, "table")]).form == ("F32", 8, 3)


def test_the_row_cache_keeps_the_latest_rows_within_its_size():
    cache = RowCache(3 * (10 + ENTRY_BYTES))
    cache.add("t", {id: bytes([id] * 10) for id in range(3)})
    cache.find("t", [0])
    cache.add("u", {0: b"0123456789"})
    assert cache.find("t", [0, 1, 2]).keys() == {0, 2}
