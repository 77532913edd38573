import pytest

from tests.gpu.support import HAS_COMPILER


@pytest.fixture(autouse=True, scope="session")
def _needs_the_gpu_compiler():
    if not HAS_COMPILER:
        pytest.skip("JAX's CUDA plugin is not installed.")
