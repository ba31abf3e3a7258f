"""Parameters for a test of every tiny family."""

import pytest

from hookspecs.testing.tiny import FAMILIES


def families(*quick):
    """All but these are slow."""
    return [pytest.param(one, marks=[] if one in quick else pytest.mark.slow) for one in FAMILIES]
