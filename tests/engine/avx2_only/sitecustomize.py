"""On the PYTHONPATH of every process of a CPU engine, since only vLLM's AVX2 operators are installed.

A wider CPU would also send Qwen3-Next to a conv that the plugin does not replace.
"""

import torch

for question in ("_is_avx512_supported", "_is_avx512_bf16_supported", "_is_amx_tile_supported"):
    setattr(torch.cpu, question, lambda: False)
