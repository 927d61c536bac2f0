import json
import sys

import pytest
import torch
from helpers import run_python
from shell import tilestep

from tilestep.harness.families import FAMILIES
from tilestep.harness.families.conv import cases as conv_cases
from tilestep.harness.results.stored import Run
from tilestep.recurrent.conv import torch_backend

WITHOUT_TRITON = "import sys; sys.modules['triton'] = None; from tilestep.cli import main; main()"


def test_info_says_which_back_end_and_why():
    code, text = tilestep("info", "--device", "cpu")
    assert code == 0 and "backend:  torch" in text and "cpu tensors take" in text


def test_info_says_which_vllm_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "vllm:     not installed; tilestep supports vLLM 0.35 and 0.36" in tilestep("info")[1]


def test_check_passes_here():
    code, text = tilestep("check", "slots", "--device", "cpu")
    assert code == 0 and "10 of 10 cases match" in text


@pytest.mark.parametrize("command", [("check", "conv"), ("bench", "conv", "--quick")])
def test_a_wrong_result_fails_the_command(monkeypatch, command):
    right = conv_cases.causal_conv1d_update
    monkeypatch.setattr(conv_cases.UpdateCase, "operator", staticmethod(lambda **arguments: right(**arguments) * 1.02))
    code, text = tilestep(*command, "--device", "cpu")
    assert code == 1 and "the oracle says" in text


def test_an_unwritten_state_fails_the_check(monkeypatch):
    monkeypatch.setattr(torch_backend, "_write_state", lambda *arguments: None)
    code, text = tilestep("check", "conv", "--device", "cpu")
    assert code == 1 and "state[" in text


def test_quick_bench_covers_every_family_with_neither_triton_nor_a_gpu(tmp_path):
    path = tmp_path / "results.json"
    done = run_python("-c", WITHOUT_TRITON, "bench", "--quick", "--json", path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    results = Run.read(path).results
    assert {result.family for result in results} == set(FAMILIES)
    assert all(
        {"tilestep", "PyTorch"} <= set(result.times) and result.limit and not result.failures for result in results
    )
    assert json.loads(path.read_text())["version"] == 1


def test_a_missing_triton_is_explained():
    done = run_python("-c", WITHOUT_TRITON, "check", "--backend", "triton")
    assert done.returncode == 2 and "needs Triton 3.6" in done.stderr and "Traceback" not in done.stderr


def test_an_old_triton_is_explained(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.1")
    code, text = tilestep("check", "--backend", "triton")
    assert code == 2 and "3.5.1 is installed" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bench", "embedding"), "embedding"),
        (("bench", "--device", "cuda:99"), "--device cuda:99 cannot be used"),
        (("bench", "--device", "meta"), "--device meta cannot be used"),
        (("bench", "--backend", "fast"), "backend is 'fast'"),
        (("bench", "--match", "nothing like it"), "no case's name contains"),
        (("bench", "--json", "no/such/folder/out.json"), "does not exist"),
        (("bench", "conv", "--layer", "layer.safetensors"), "use it with `tilestep bench moe`"),
        (("tune", "--device", "cpu"), "nothing to tune"),
        (("tune", "--experts", "4"), "--top-k is 10"),
        (("compare", "model", "--text", "missing.txt"), "cannot read missing.txt"),
    ],
)
def test_a_mistake_gets_a_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, text = tilestep(*arguments)
    assert code == 2 and message in text
    assert not list(tmp_path.iterdir())


def test_it_runs_as_a_module():
    assert f"torch:    {torch.__version__}" in run_python("-m", "tilestep", "info").stdout
