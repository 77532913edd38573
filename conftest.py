"""Settings for the tests, and for the examples in docstrings and docs."""

import matplotlib
import matplotlib.pyplot as plt
import pytest
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.fixture(autouse=True)
def _examples_that_need_nnx(request):
    # NNX uses JAX's private names, and at times fails to import on the newest JAX.
    if request.path.suffix == ".md" and "import nnx" in request.path.read_text():
        pytest.importorskip("flax.nnx", exc_type=ImportError)
