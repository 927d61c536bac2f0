"""The model families whose decoder layers we serve. Each has a file here, and its names in `symbols.py`."""

from tilestep.integrations.vllm.models.family import Family
from tilestep.integrations.vllm.models.qwen import QWEN
from tilestep.integrations.vllm.models.qwen4 import QWEN4

__all__ = ["FAMILIES", "PLAIN_MODELS", "Family"]

FAMILIES = (QWEN, QWEN4)

# The models under `vllm.models` are written for one platform, and many reach into vLLM's MoE kernel or its layout of
# the weights, or tell it to leave its last step to theirs. These do not, so we may serve their experts.
PLAIN_MODELS = ("deepseek_v32", "deepseek_v4.nvidia", "minicpm5_moe", "nemotron_h", "qwen3_5", "qwen4_exp.nvidia")
