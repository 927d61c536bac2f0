"""These tests need SGLang. They take their checkpoints and their reference from the tests of the vLLM plugin."""

import inspect
import multiprocessing
import sys
from pathlib import Path

import pytest

pytest.importorskip("sglang")
sys.path.append(str(Path(__file__).parents[1] / "vllm" / "engine"))


def pytest_configure(config):
    config.addinivalue_line("markers", "forked: runs in a child process, since it changes SGLang for good")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("forked"):
        return None
    given = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    child = multiprocessing.get_context("fork").Process(target=pyfuncitem.obj, kwargs=given)
    child.start()
    try:
        child.join()
    finally:
        child.kill()
    if child.exitcode:
        pytest.fail(f"the child ended with status {child.exitcode}; its traceback is in stderr", pytrace=False)
    return True
