"""Without a GPU the kernel back ends run in Triton's interpreter; with one, they run there."""

import gc
import importlib.util
import os

import pytest
import torch
from helpers import Where
from hypothesis import HealthCheck, Phase, settings

# These run in other environments: the Makefile's targets name their folders.
collect_ignore = [
    "ascend",
    *(f"integrations/{name}" for name in ("sglang", "vllm/adapters", "vllm/engine", "vllm_ascend")),
]

HAS_TRITON = importlib.util.find_spec("triton") is not None
# Triton reads this when a kernel is defined, so it holds for the whole process.
if HAS_TRITON and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETING = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"
for name in ("TILESTEP_TUNED", "TILESTEP_CHECK_VALUES"):
    os.environ.pop(name, None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For child processes.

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
    "ascend-interpreted": Where(torch.device("cpu"), "ascend"),
    "ascend-on-gpu": Where(torch.device("cuda", 0), "ascend"),
    "torch-on-gpu": Where(torch.device("cuda", 0), "torch"),
}


def _places(*names):
    def marks(place):
        return (
            [pytest.mark.gpu] if place.device.type == "cuda" else [pytest.mark.interpreter] * (place.backend != "torch")
        )

    return [pytest.param(name, marks=marks(PLACES[name])) for name in names]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the interpreted tests, `make test` keeps only the oracle's cases, which between them take every path."""
    for item in items:
        interpreted = item.get_closest_marker("interpreter") and item.path.name != "test_cases.py"
        if interpreted or item.get_closest_marker("compiles"):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (INTERPRETING or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and not INTERPRETING:
        pytest.skip("needs Triton's interpreter")


@pytest.fixture(params=_places(*PLACES))
def where(request):
    """Every back end, on every device that it can use here."""
    return PLACES[request.param]


@pytest.fixture(params=_places("interpreter", "gpu", "ascend-interpreted", "ascend-on-gpu"))
def kernels(request):
    """The kernel back ends alone."""
    return PLACES[request.param]


@pytest.fixture(params=_places("interpreter", "gpu"))
def gpu_kernels(request):
    """The "triton" back end alone."""
    return PLACES[request.param]


@pytest.fixture(params=_places("torch", "interpreter", "gpu", "torch-on-gpu"))
def off_ascend(request):
    """The back ends that serve everything."""
    return PLACES[request.param]


@pytest.fixture
def gpu():
    return PLACES["gpu"]


@pytest.fixture(autouse=True)
def return_gpu_memory():
    """Workers share a card, and the tests of huge strides take gigabytes."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()
