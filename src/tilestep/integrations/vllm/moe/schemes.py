"""Which of vLLM's MoE methods hold weights in one of our formats, and in which of a layer's tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilestep._core.checks import Unsupported
from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.fp4 import Nvfp4
from tilestep.formats.fp8 import BLOCK_SIDES, Fp8Block
from tilestep.formats.int4 import GROUP_SIZES, WHOLE_ROW, Int4
from tilestep.integrations.vllm import reasons, symbols
from tilestep.integrations.vllm.moe import repack

# vLLM's names, and ours. Its kernels disagree on what a gated "relu2" is.
ACTIVATION_NAMES = {
    **{name: name for name in ("silu", "gelu", "gelu_tanh", "swigluoai")},
    **{f"{name}_no_mul": name for name in ("silu", "gelu", "gelu_tanh", "relu2")},
}


class Storage(NamedTuple):
    """How one layer's weights lie once vLLM has loaded them."""

    format: WeightFormat
    # For each part of the format, the name of its tensor after "w13_" or "w2_", and the conversion if it needs one.
    parts: Mapping[str, repack.Convert | None]


class Scheme(NamedTuple):
    """vLLM's method still creates and loads the weights. We then use them where they lie."""

    # It takes the method, and raises Unsupported for a variant that we do not serve.
    storage: Callable[[Any], Storage]
    # The step of the method that would repack the weights for vLLM's kernel, and that we replace.
    last_step: str = "process_weights_after_loading"
    weight_only: bool = False  # vLLM's GPU kernel would not quantise the activations, and our int8 one does.
    loads_biases: bool = False
    # With swigluoai, its gate and up rows alternate. For other methods, vLLM's own kernels disagree on their order.
    interleaves: bool = False
    # EPLB can move the experts of all our formats, but vLLM's loader must also fill the redundant ones.
    loads_replicas: bool = True


def _float(method: Any) -> Storage:
    return Storage(FORMATS["float"], {"weight": None})


def _compressed_int8(method: Any) -> Storage:
    return Storage(FORMATS["int8"], {"weight": None, "weight_scale": None})


def _online_int8(method: Any) -> Storage:
    return Storage(FORMATS["int8"], {"weight": None, "scale": None})


def _fp8_by_tensor(method: Any) -> Storage:
    """Gate and up keep their own scales, so no code is rounded again."""
    return Storage(FORMATS["fp8"], {"weight": None, "weight_scale": repack.scale_for_each_row})


def fp8_block_of(shape: list[int]) -> Fp8Block:
    if not all(side in BLOCK_SIDES for side in shape):
        raise Unsupported(f"its FP8 blocks are {shape[0]} x {shape[1]}, and a side must be 32, 64 or 128")
    return Fp8Block.of(shape)


def _fp8_by_block(shape: list[int], scales: str) -> Storage:
    return Storage(fp8_block_of(shape), {"weight": None, scales: None})


def _fp8(method: Any) -> Storage:
    """If tensor parallelism cuts the checkpoint's blocks, `moe_block_shape` is the finer grid that vLLM loads."""
    return _fp8_by_block(method.moe_block_shape, "weight_scale_inv") if method.block_quant else _fp8_by_tensor(method)


def _compressed_fp8(method: Any) -> Storage:
    if method.block_quant:
        return _fp8_by_block(method.weight_block_size, "weight_scale")
    if method.weight_quant.strategy == "tensor":
        return _fp8_by_tensor(method)
    return Storage(FORMATS["fp8"], {"weight": None, "weight_scale": None})


def _int4(method: Any, bits: int, group_size: int, zero_points: bool) -> Int4:
    if bits != 4:
        raise Unsupported(f"its weights are weight-only int{bits}, not int4")
    return int4_of(group_size, zero_points, method.moe.hidden_dim, method.moe.intermediate_size_per_partition)


def int4_of(group_size: int, zero_points: bool, hidden_size: int, intermediate_size: int) -> Int4:
    """The format of a rank's experts. We keep vLLM's scales, so the groups must be of a size that we have."""
    if group_size not in GROUP_SIZES:
        raise Unsupported(f"its int4 groups have {group_size} inputs, not 16, 32, 64 or 128")
    if hidden_size % group_size or intermediate_size % group_size:
        raise Unsupported(f"its int4 groups of {group_size} do not divide this rank's part of the layer")
    return Int4(group_size, int(zero_points))


def _compressed_int4(method: Any) -> Storage:
    weights = method.weight_quant
    if weights.actorder in ("group", "dynamic"):
        raise Unsupported("its groups are in activation order (actorder)")
    if weights.type != "int":
        raise Unsupported(f"its packed weights are of the type {weights.type}, not int")
    if weights.strategy != "group":
        raise Unsupported(reasons.INT4_BY_CHANNEL)
    format = _int4(method, method.num_bits, method.group_size, not method.symmetric)
    zeros = {} if method.symmetric else {"weight_zero_point": repack.column_major_zeros}
    return Storage(format, {"weight_packed": repack.row_major_codes, "weight_scale": None, **zeros})


def _gptq(method: Any) -> Storage:
    """vLLM's config has already refused activation order (desc_act) and zero points."""
    config = method.quant_config
    format = _int4(method, config.quant_type.size_bits, config.group_size, zero_points=False)
    return Storage(format, {"qweight": repack.gptq_codes, "scales": repack.transposed})


def _awq(method: Any) -> Storage:
    config = method.quant_config
    if not config.zero_point or config.group_size == WHOLE_ROW:
        raise Unsupported("its AWQ weights have no zero points or no groups")
    format = _int4(method, config.weight_bits, config.group_size, zero_points=True)
    return Storage(format, {"qweight": repack.awq_codes, "scales": repack.transposed, "qzeros": repack.awq_nibbles})


def _moe_wna16(method: Any) -> Storage:
    """Its loader brings GPTQ and AWQ into one layout, and halves the groups until they divide the layer."""
    config, layer = method.quant_config, method.moe
    if config.group_size == WHOLE_ROW:
        raise Unsupported("moe_wna16 cannot load int4 weights that have no groups")
    if config.has_zp and "gptq_v2" in map(config.full_config.get, ("checkpoint_format", "format")):
        raise Unsupported("moe_wna16 reads the zero points of gptq_v2 as those of gptq")
    size = config.group_size
    if size & (size - 1) == 0:
        size = math.gcd(size, layer.hidden_dim, layer.intermediate_size_per_partition)
    convert = repack.gptq_zeros if config.linear_quant_method == "gptq" else repack.column_major_zeros
    zeros = {"qzeros": convert} if config.has_zp else {}
    format = _int4(method, config.weight_bits, size, config.has_zp)
    return Storage(format, {"qweight": repack.row_major_codes, "scales": None, **zeros})


def _mxfp4(method: Any) -> Storage:
    """vLLM pads the layer with zeros, which add nothing to the result."""
    return Storage(FORMATS["mxfp4"], {"weight": repack.row_major_codes, "weight_scale": None})


def _nvfp4(method: Any, size: int) -> WeightFormat:
    if size != Nvfp4.group_size:
        raise Unsupported(f"its NVFP4 groups have {size} inputs, not {Nvfp4.group_size}")
    if method.moe.hidden_dim % size or method.moe.intermediate_size_per_partition % size:
        raise Unsupported(f"its NVFP4 groups of {size} do not divide this rank's part of the layer")
    return FORMATS["nvfp4"]


def _modelopt_nvfp4(method: Any) -> Storage:
    parts = {"weight": repack.row_major_codes, "weight_scale": None, "weight_scale_2": repack.scale_for_each_row}
    return Storage(_nvfp4(method, method.quant_config.group_size), parts)


def _compressed_nvfp4(method: Any) -> Storage:
    parts = {"weight_packed": repack.row_major_codes, "weight_scale": None}
    return Storage(_nvfp4(method, method.group_size), {**parts, "weight_global_scale": repack.divisor_for_each_row})


SCHEMES = {
    symbols.FLOAT_MOE: Scheme(_float, loads_biases=True, interleaves=True),
    symbols.COMPRESSED_INT8_MOE: Scheme(_compressed_int8, loads_biases=True),
    symbols.ONLINE_INT8_MOE: Scheme(
        _online_int8, "_setup_kernel", weight_only=True, loads_biases=True, interleaves=True
    ),
    symbols.FP8_MOE: Scheme(_fp8, loads_biases=True),
    symbols.COMPRESSED_FP8_MOE: Scheme(_compressed_fp8),
    symbols.MODELOPT_FP8_MOE: Scheme(_fp8_by_tensor),
    symbols.COMPRESSED_INT4_MOE: Scheme(_compressed_int4, loads_biases=True),
    symbols.GPTQ_MOE: Scheme(_gptq, loads_biases=True),
    symbols.AWQ_MOE: Scheme(_awq),
    symbols.WNA16_MOE: Scheme(_moe_wna16, loads_replicas=False),
    symbols.MXFP4_MOE: Scheme(_mxfp4, loads_biases=True, interleaves=True, loads_replicas=False),
    symbols.NVFP4_MOE: Scheme(_modelopt_nvfp4),
    symbols.COMPRESSED_NVFP4_MOE: Scheme(_compressed_nvfp4),
}
