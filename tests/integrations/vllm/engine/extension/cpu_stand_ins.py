"""A worker extension that lets a CPU build models which vLLM builds only for a GPU.

Its 4-bit kernels keep the weights as floats, and spoil the loaded tensors as a GPU's reordering would. With
DEFER_ALL_REDUCE=1, NVIDIA's Qwen3.5 leaves each sum over the ranks to the next norm, as it does beside FlashInfer.
"""

import os
from unittest import mock

import torch
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.layers.quantization import auto_gptq
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.platforms import PlatformEnum

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def keep_floats(layer, weight, codes):
    layer.floats = weight.bfloat16()
    codes.data.zero_()


def widen_int4(kernel, layer):
    codes, scales, zeros = kernel._get_weight_params(layer)
    unpack, config = unpack_quantized_values_into_int32, kernel.config
    values = unpack(codes.data, config.weight_type, codes.packed_dim)
    values, scales = (
        each if own.output_dim == 0 else each.t() for each, own in ((values, codes), (scales.data, scales))
    )
    middle = unpack(zeros.data, config.weight_type, 0)[..., None] if config.zero_points else 8
    keep_floats(layer, ((values.unflatten(1, (scales.shape[1], -1)) - middle) * scales[..., None]).flatten(1), codes)


def widen_nvfp4(kernel, layer):
    nibbles = torch.stack([layer.weight & 15, layer.weight >> 4], -1).flatten(1).long()
    scales = layer.weight_scale.float().repeat_interleave(16, 1) * layer.weight_global_scale
    keep_floats(layer, E2M1[nibbles] * scales, layer.weight)


def multiply(kernel, layer, x, bias=None):
    return torch.nn.functional.linear(x.float(), layer.floats.float()).to(x.dtype)


for kind, widen in ((CPUWNA16LinearKernel, widen_int4), (kernels.MarlinNvFp4LinearKernel, widen_nvfp4)):
    kind.process_weights_after_loading, kind.apply_weights = widen, multiply
kernels.MarlinNvFp4LinearKernel.is_supported = classmethod(lambda *_: (True, None))
kernels._POSSIBLE_KERNELS[PlatformEnum.CPU] = [CPUWNA16LinearKernel]
kernels._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [kernels.MarlinNvFp4LinearKernel]
auto_gptq.verify_marlin_supported = lambda **_: None
torch.cuda.Event = mock.MagicMock  # Qwen4 makes two for its shared expert, and uses them only beside a second stream.

if os.environ.get("DEFER_ALL_REDUCE"):
    from vllm.models.qwen3_5.nvidia import model

    model.flashinfer_trtllm_fused_allreduce_norm = object()


class CpuStandIns:
    """vLLM imports this file for the class, in each worker and before it loads the model."""
