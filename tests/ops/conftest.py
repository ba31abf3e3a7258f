import pytest

from host.ops import native


@pytest.fixture(scope="module", params=native.variants())
def ops(request):
    """Each build of the kernels that this processor runs."""
    return native.NativeOps(request.param, threads=2)
