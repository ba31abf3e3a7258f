"""Parameters for a test of every tiny family."""

import pytest

from hookspecs.testing.tiny import FAMILIES


def families(*quick):
    """All but these are slow."""
    return [pytest.param(one, marks=[] if one in quick else pytest.mark.slow) for one in FAMILIES]


FIRST = "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "gemma4", "qwen4_exp"
"""The other families vary these."""
