"""The vLLM plugin. It does nothing unless TILESTEP_VLLM is set, and importing it imports no vLLM."""

from tilestep.integrations.vllm.ledger import counts
from tilestep.integrations.vllm.plugin import register
from tilestep.integrations.vllm.seams import UnsupportedVllm

__all__ = ["UnsupportedVllm", "counts", "register"]
