"""Profiles a GPU's memory with the largest step, before the KV cache is sized."""

import math

import torch

from hookspecs import Config, SamplingParams
from hookspecs.ops import BLOCK_TOKENS
from host.ops.interface import HostOps
from host.ops.memory import lazy_zeros
from host.worker.loading import Loaded
from host.worker.rules import Rules
from host.worker.runner import SCORED_ROWS, Runner
from host.worker.step import Chunk

COSTLIEST = SamplingParams(top_p=0.5, logprobs=1, prompt_logprobs=1)
RULES = Rules.of(COSTLIEST)
LARGE_GPU_BYTES = 70 * 2**30
WARM_UP_TOKENS = 1, 16, 64, 256, 1024
"""Steps of these sizes compile the kernels' other tilings before a request waits for them."""


def gpu_token_budget(device: torch.device) -> int:
    """Enough for the matmuls to reach their full rate. The larger GPUs are the faster ones too."""
    return 8192 if torch.cuda.mem_get_info(device)[1] >= LARGE_GPU_BYTES else 2048


def profile_step(ops: HostOps, loaded: Loaded, config: Config, max_length: int) -> None:
    """torch keeps the memory that the step took, so what is free afterwards is for the cache.

    Every rank runs it. Its results mean nothing, so all positions share a single block.
    """
    torch.cuda.empty_cache()
    groups = loaded.model.state_groups
    caches = [lazy_zeros((1, *g.block.shape), g.block.dtype, ops.device) for g in groups]
    runner = Runner(ops, loaded.model, caches, loaded.tables, loaded.weights.variants)

    def chunk(length: int, scored: bool = False) -> Chunk:
        tables = [[0] * math.ceil(length / BLOCK_TOKENS)] * len(groups)
        score = range(length - 1 if scored else 0)
        return Chunk([0] * length, 0, length, tables, length, COSTLIEST, RULES, 0, score, True)

    each, rest = divmod(config.max_num_batched_tokens, config.max_num_seqs)
    lengths = [min(each + (index < rest), max_length) for index in range(config.max_num_seqs)]
    largest = [chunk(n, index * (n - 1) < SCORED_ROWS) for index, n in enumerate(lengths)]
    most = min(config.max_num_batched_tokens, max_length)
    for step in largest, *([chunk(length)] for length in WARM_UP_TOKENS if length <= most):
        runner.lead(step, lambda _: None)()
