"""The example that trains a live server through worker_ext."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.exhaustive
def test_the_example_s_reward_rises():
    example = Path(__file__).parents[2] / "examples/policy_gradient.py"
    lines = subprocess.check_output([sys.executable, example], text=True, timeout=300).splitlines()
    rewards = [float(line.split()[-1]) for line in lines]
    assert rewards[0] < 0.1
    assert rewards[-1] > 0.5
