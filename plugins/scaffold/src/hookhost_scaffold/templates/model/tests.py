from collections.abc import Callable
from pathlib import Path

import pytest

from hookspecs.testing.suites import ModelSuite


class TestConformance(ModelSuite):
    plugin = "my_plugin"

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny_checkpoint: Callable[..., Path]) -> Path:
        """Random weights, from transformers. Set the fields whose defaults would hide a mistake."""
        return tiny_checkpoint(
            "granite",
            rms_norm_eps=0.01,
            rope_parameters={"rope_type": "default", "rope_theta": 500.0},
            # Granite's own:
            embedding_multiplier=2.0,
            attention_multiplier=0.2,
            residual_multiplier=0.7,
            logits_scaling=1.5,
        )
