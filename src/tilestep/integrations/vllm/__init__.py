"""The vLLM plugin. It does nothing unless TILESTEP_VLLM is set, and importing it imports no vLLM."""

from tilestep.integrations.vllm.counting import counts
from tilestep.integrations.vllm.plugin import UnsupportedVllm, register

__all__ = ["UnsupportedVllm", "counts", "register"]
