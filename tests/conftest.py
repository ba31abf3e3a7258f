import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

# Triton reads it on import. It also keeps the suite on the CPU, where a machine has a GPU.
os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("emulated", settings.get_profile("seeded"), max_examples=20)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        seen[item.function] += 1
        for tier in "slow", "exhaustive":
            mark = item.get_closest_marker(f"{tier}_after")
            if mark and seen[item.function] > mark.args[0]:
                item.add_marker(tier)
        mark = item.get_closest_marker("exhaustive_with")
        if mark and any(word in item.callspec.id for word in mark.args):
            item.add_marker("exhaustive")


@pytest.fixture(scope="session")
def sample_site(tmp_path_factory):
    """A folder into which pip has installed the packages in `packages/`."""
    root = tmp_path_factory.mktemp("samples")
    sources = shutil.copytree(Path(__file__).parent / "packages", root / "sources")
    install = ["pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    command = [sys.executable, "-m", *install, "--target", root / "site", *sources.iterdir()]
    subprocess.run(command, check=True)
    return root / "site"


@pytest.fixture(scope="module")
def samples(sample_site):
    """Makes the sample plugins visible, here and in subprocesses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(sample_site)
        patch.setenv("PYTHONPATH", str(sample_site), prepend=os.pathsep)
        yield
