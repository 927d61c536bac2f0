"""Telling the plugin of another device, and taking it out of vLLM again."""

from contextlib import contextmanager
from unittest import mock

from tilestep.integrations.vllm import loading, plugin, proving, symbols
from tilestep.integrations.vllm.moe import kernel_layout


@contextmanager
def as_on(device):
    """vLLM's platform answers as that of this kind of device would."""
    answers = {"is_cpu": device == "cpu", "is_cuda": device == "cuda", "is_cuda_alike": device == "cuda"}
    questions = {name: lambda answer=answer: answer for name, answer in answers.items()}
    with mock.patch.multiple(symbols.PLATFORM.get(), device_type=device, **questions):
        yield


def take_out():
    for patches in reversed([*plugin._hooks.values(), *plugin._on.values()]):
        patches.close()
    kernel_layout.copied.clear()
    for state in (plugin._on, plugin._off, plugin._hooks, kernel_layout.holders, loading._waiting, proving.handed_back):
        state.clear()
