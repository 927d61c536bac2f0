"""The worker extension of `serve-bench`, with the methods that only tests call."""

import os

import planting  # noqa: F401 (It does nothing unless its variables are set.)
import torch
from vllm.utils import jit_monitor

from tilestep.harness.serving.probe import Probe


class ProcessProbe(Probe):
    def tilestep_log_compiles(self):
        """Switch on vLLM's JIT monitor, which vLLM itself does only after its own slow warm-up."""
        jit_monitor.activate()

    def tilestep_process(self):
        return {"pid": os.getpid(), "device_bytes": torch.cuda.memory_reserved()}
