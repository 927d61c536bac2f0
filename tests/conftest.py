"""Without a GPU the "triton" back end runs in Triton's interpreter; with one, it runs there."""

import importlib.util
import os

import pytest
import torch
from helpers import Where
from hypothesis import HealthCheck, Phase, settings

HAS_TRITON = importlib.util.find_spec("triton") is not None
# Triton reads this when a kernel is defined, so it holds for the whole process.
if HAS_TRITON and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETING = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"
for name in ("TILESTEP_TUNED", "TILESTEP_CHECK_VALUES"):
    os.environ.pop(name, None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # Shrinking a failure through the interpreter takes minutes.
)
settings.load_profile("seeded")

PLACES = {
    "torch": Where(torch.device("cpu"), "torch"),
    "interpreter": Where(torch.device("cpu"), "triton"),
    "gpu": Where(torch.device("cuda", 0), "triton"),
    "torch-on-gpu": Where(torch.device("cuda", 0), "torch"),
}
_INTERPRETER = pytest.param("interpreter", marks=pytest.mark.interpreter)
_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (INTERPRETING or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and not INTERPRETING:
        pytest.skip("needs Triton's interpreter")


@pytest.fixture(params=["torch", _INTERPRETER, _GPU, pytest.param("torch-on-gpu", marks=pytest.mark.gpu)])
def where(request):
    """Every back end, on every device that it can use here."""
    return PLACES[request.param]


@pytest.fixture(params=[_INTERPRETER, _GPU])
def kernels(request):
    """The kernel back end alone."""
    return PLACES[request.param]


@pytest.fixture
def gpu():
    return PLACES["gpu"]
