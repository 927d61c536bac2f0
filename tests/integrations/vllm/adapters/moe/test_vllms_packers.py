"""`from_checkpoint` on GPTQ and AWQ tensors that vLLM's own code has quantised and packed."""

import pytest
import torch
from layers import assert_reads, written_layer
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types

GROUP_SIZES = pytest.mark.parametrize("group_size", [32, 128, -1])


@GROUP_SIZES
@pytest.mark.parametrize(("symmetric", "version"), [(True, "gptq"), (False, "gptq"), (False, "gptq_v2")])
def test_gptq(group_size, symmetric, version):
    def write(weight):
        (n, k), kind = weight.shape, scalar_types.uint4b8 if symmetric else scalar_types.uint4
        meant, codes, scales, zeros = quant_utils.quantize_weights(weight.t(), kind, group_size, not symmetric)
        zeros = torch.full_like(scales, 3).int() if symmetric else zeros - int(version == "gptq")  # Junk, if symmetric.
        stored = {"qweight": quant_utils.gptq_pack(codes, 4, k, n), "scales": scales}
        stored["g_idx"] = torch.arange(k, dtype=torch.int32) // (k // len(scales))
        return {**stored, "qzeros": quant_utils.pack_cols(zeros, 4, *zeros.shape)}, meant.t()

    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": symmetric}
    assert_reads(written_layer(write), {**config, "checkpoint_format": version}, "int4")


@GROUP_SIZES
def test_awq(group_size):
    def write(weight):
        meant, codes, scales, zeros = quant_utils.quantize_weights(weight.t(), scalar_types.uint4, group_size, True)
        codes, zeros = (quant_utils.awq_pack(each, 4, *each.shape) for each in (codes, zeros))
        return {"qweight": codes, "scales": scales, "qzeros": zeros}, meant.t()

    layer = written_layer(write)
    assert_reads(layer, {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}, "int4")
    assert_reads(layer, None, "int4")
