from functools import cache

import pytest

from support.vision import Tiny


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    return cache(lambda name: Tiny(name, tmp_path_factory.mktemp(name)))
