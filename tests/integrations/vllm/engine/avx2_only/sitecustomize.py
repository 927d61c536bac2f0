"""On the PYTHONPATH of every process of a CPU engine, since only vLLM's AVX2 operators are installed.

A wider CPU would also send Qwen3-Next to a conv that the plugin does not replace.
"""

import importlib.util
import sys
import types

import torch

for question in ("_is_avx512_supported", "_is_avx512_bf16_supported", "_is_amx_tile_supported"):
    setattr(torch.cpu, question, lambda: False)

# vLLM's Qwen3.5 imports these for pictures, which no test sends. They need torchvision, whose wheel needs CUDA.
if importlib.util.find_spec("torchvision") is None:
    for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
        absent = sys.modules[f"transformers.models.{name}"] = types.ModuleType(name)
        absent.smart_resize = None


def _without_checkpoints(*arguments):
    """vLLM 0.36 passes two more arguments than the older build of this operator takes, for the prefix cache."""
    assert all(argument is None for argument in arguments[12:]), "start this engine with --no-enable-prefix-caching"
    return torch._C._jit_get_operation("_C::chunk_gated_delta_rule_cpu")[0](*arguments[:12])


torch.ops._C.chunk_gated_delta_rule_cpu = _without_checkpoints
