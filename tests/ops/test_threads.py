"""How a step's work is cut up for a machine with many cores."""

import math

import pytest
import torch

from hookspecs.ops import AttentionLayer, Norm, PagedBatch
from host.common.machine import node_cores
from host.ops import native

THREADS = 64
HIDDEN, INNER, HEADS = 2048, 8192, 32  # SmolLM2-1.7B's.


@pytest.fixture
def ops():
    yield (ops := native.NativeOps(native.best_variant(), THREADS))
    ops.kernels.set_threads(2)


def tasks_of(ops, work):
    """Of each of the jobs that `work` runs. The threads wait for each other after every job."""
    before = ops.kernels.jobs_done()
    work()
    return [ops.kernels.tasks_of(job) for job in range(before, ops.kernels.jobs_done())]


@pytest.mark.parametrize("rows", [1, 16, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_every_thread_gets_an_equal_share_of_each_matmul(ops, rows, dtype):
    for inputs, outputs in (HIDDEN, 3 * HIDDEN), (HIDDEN, HIDDEN), (INNER, HIDDEN):
        layer, norm = ops.linear(inputs, [outputs], dtype), Norm(torch.ones(inputs), 1e-5)
        prepared, multiplied = tasks_of(ops, lambda: layer(torch.ones(rows, inputs), norm))  # noqa: B023
        assert prepared == rows and multiplied % THREADS == 0


@pytest.mark.parametrize("kv_heads", [HEADS, 8])
@pytest.mark.parametrize(("sequences", "tokens"), [(1, 1), (1, 4), (16, 1), (1, 512)])
def test_attention_is_shared_down_to_one_head_of_one_token(ops, kv_heads, sequences, tokens):
    dim, rows, blocks = HIDDEN // HEADS, sequences * tokens, math.ceil(tokens / 32)
    block = ops.kv_block(1, kv_heads, dim, torch.bfloat16)
    chunks = torch.tensor([[i * tokens, tokens, 0, i * blocks] for i in range(sequences)]).int()
    qkv = torch.randn(rows, (HEADS + 2 * kv_heads) * dim)
    layer, results = AttentionLayer(0, HEADS, dim, None), []

    def attend():
        cache = torch.zeros(sequences * blocks, *block.shape, dtype=block.dtype)
        batch = PagedBatch(cache, chunks, torch.arange(len(cache)).int())
        results.append(ops.attention(qkv.clone(), layer, batch))

    cached, attended = tasks_of(ops, attend)
    assert cached >= min(math.ceil(rows / 8) * kv_heads, THREADS)
    assert attended >= min(rows * HEADS, THREADS)
    ops.kernels.set_threads(1)
    attend()
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("usable", "expected"),
    [
        (range(8), [[0, 2, 4, 6], [1, 3, 5, 7]]),
        (range(4), [[0, 2], [0, 2], [1, 3], [1, 3]]),
        (range(4), [[0, 1, 2, 3]] * 3),
        (range(4), [[0, 1, 2, 3]]),
        (range(3), [[0, 1, 2]] * 2),
        ([1, 3], [[1, 3]] * 2),
    ],
)
def test_ranks_that_divide_evenly_keep_to_a_numa_node_each(tmp_path, monkeypatch, usable, expected):
    for core in range(8):
        (tmp_path / f"node{core % 2}/cpu{core}").mkdir(parents=True)
    (tmp_path / "node2").mkdir()  # Memory without cores.
    (tmp_path / "node2/cpulist").touch()
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(usable))
    ranks = len(expected)
    assert [sorted(node_cores(rank, ranks, tmp_path)) for rank in range(ranks)] == expected
    assert node_cores(0, ranks, tmp_path / "no such folder") == set(usable)
