"""Which of vLLM's linear layers load 4-bit weights in one of our formats, and in which of their tensors."""

from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.formats import FORMATS
from tilestep.formats.base import Matrix
from tilestep.formats.int4 import GROUP_SIZES, Int4
from tilestep.integrations.vllm import reasons, symbols
from tilestep.integrations.vllm.moe import repack
from tilestep.integrations.vllm.moe.schemes import Storage

# A layer may have these beside its weight's parts. Any other tensor might change its result in a way that we miss.
_NOT_READ = ("input_global_scale", "input_scale", "qzeros", "w_zp", "weight_shape")


def storage_of(linear: Any, what: str) -> Storage | None:
    """How the weights will lie once they are loaded, or None if the layer is of no 4-bit kind that we know.

    Ask before vLLM lays them out for its kernel. One that we cannot read raises Unsupported, as `what`.
    """
    method = linear.quant_method
    if symbols.COMPRESSED_LINEAR.is_class_of(method):
        method = linear.scheme
    read = next((read for kind, read in _READERS.items() if kind.is_class_of(method)), None)
    if read is None or (storage := read(method)) is None:
        return None
    if any(name not in (*storage.parts, *_NOT_READ) for name, _ in linear.named_parameters(recurse=False)):
        raise Unsupported(reasons.own_layout(what))  # Marlin reorders a bias, for example.
    return storage


def _int4(method: Any) -> Int4 | None:
    config = method.kernel and method.kernel.config
    if config is None or config.weight_type.size_bits != 4 or config.group_size not in GROUP_SIZES:
        return None
    return Int4(config.group_size, int(config.zero_points))


def _compressed_int4(scheme: Any) -> Storage | None:
    if (format := _int4(scheme)) is None:
        return None
    zeros = {"weight_zero_point": repack.column_major_zeros} if format.zero_points else {}
    return Storage(format, {"weight_packed": repack.row_major_codes, "weight_scale": None, **zeros})


def _gptq(method: Any) -> Storage | None:
    if (format := _int4(method)) is None or format.zero_points:
        return None
    return Storage(format, {"qweight": repack.gptq_codes, "scales": repack.transposed})


def _awq(method: Any) -> Storage | None:
    if (format := _int4(method)) is None or not format.zero_points:
        return None
    return Storage(format, {"qweight": repack.awq_codes, "scales": repack.transposed, "qzeros": repack.awq_nibbles})


def _largest_scale(scales: Tensor, matrix: Matrix) -> Tensor:
    """vLLM gives all projections of a fused layer the largest of their global scales, and it runs the larger steps."""
    return scales.max().float().expand(matrix.n)


def _largest_divisor(divisors: Tensor, matrix: Matrix) -> Tensor:
    return _largest_scale(divisors, matrix).reciprocal()


def _compressed_nvfp4(scheme: Any) -> Storage:
    parts = {"weight_packed": repack.row_major_codes, "weight_scale": None, "weight_global_scale": _largest_divisor}
    return Storage(FORMATS["nvfp4"], parts)


def _modelopt_nvfp4(method: Any) -> Storage | None:
    is_plain = any(kind.is_class_of(method.fmt) for kind in symbols.PLAIN_MODELOPT_FORMATS)
    if not (is_plain and symbols.MODELOPT_NVFP4_WEIGHTS.is_class_of(method.wkey)):
        return None
    parts = {"weight": repack.row_major_codes, "weight_scale": None, "weight_scale_2": _largest_scale}
    return Storage(FORMATS["nvfp4"], parts)


_READERS = {
    symbols.COMPRESSED_INT4_LINEAR: _compressed_int4,
    symbols.GPTQ_LINEAR: _gptq,
    symbols.AWQ_LINEAR: _awq,
    symbols.COMPRESSED_NVFP4_LINEAR: _compressed_nvfp4,
    symbols.MODELOPT_LINEAR: _modelopt_nvfp4,
}
