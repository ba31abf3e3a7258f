import os
from pathlib import Path

import pytest


@pytest.fixture(scope="module", autouse=True)
def extensions(tmp_path_factory):
    """Makes `sample_extensions` importable, here and in subprocesses."""
    folder = str(Path(__file__).parent / "extensions")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        patch.setenv("JOURNAL", str(tmp_path_factory.mktemp("journal")))
        yield
