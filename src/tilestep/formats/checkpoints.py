"""Reading one projection as a published checkpoint stores it. It has N outputs and K inputs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, INDICES, Shape, check_tensor
from tilestep._core.intmath import ceil_div
from tilestep.formats.base import WeightFormat
from tilestep.formats.dense import Dense
from tilestep.formats.fp4 import Mxfp4, Nvfp4
from tilestep.formats.fp8 import Fp8, Fp8Block
from tilestep.formats.inputs import E4M3
from tilestep.formats.int4 import GROUP_SIZES, WHOLE_ROW, Int4, our_group_size
from tilestep.formats.int8 import Int8
from tilestep.formats.nibbles import pack, split_nibbles
from tilestep.formats.schemes import Scheme

# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
# Static scales for the activations, which we work out as we go.
_NOT_NEEDED = {"input_scale", "input_zero_point", "input_global_scale", "activation_scale"}
_SCALES = (*FLOATS, torch.float8_e8m0fnu)
_ANY = (*FLOATS, *INDICES, torch.int8, E4M3)
_ONE_NUMBER: list[Shape] = [(), (1,), (1, 1)]


class Projection(NamedTuple):
    format: WeightFormat
    parts: tuple[Tensor, ...]
    k: int


class Stored:
    """A projection's tensors, by the last part of their names. Every error gives a tensor's whole name."""

    def __init__(self, prefix: str, tensors: Mapping[str, Tensor]) -> None:
        self.prefix, self._tensors, self._unread = prefix, tensors, set(tensors) - _NOT_NEEDED

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _whole_name(self, name: str) -> str:
        """Stacked tensors are named like gate_up_proj and gate_up_proj_scale_inv, with no word "weight"."""
        return (self.prefix + name).replace("_proj_weight", "_proj")

    def take(self, name: str, dtypes: Sequence[torch.dtype], *shapes: Shape) -> Tensor:
        if name not in self._tensors:
            raise ValueError(
                f"{self._whole_name(name)} is missing; that projection has only {', '.join(self._tensors)}"
            )
        check_tensor(self._whole_name(name), self._tensors[name], dtypes, *shapes)
        self._unread.discard(name)
        return self._tensors[name]

    def refuse(self, name: str, why: str) -> NoReturn:
        raise ValueError(f"{self._whole_name(name)} {why}")

    def require_all_read(self, format: WeightFormat) -> None:
        """A tensor that we passed over could change the weights' meaning."""
        for name in sorted(self._unread):
            self.refuse(name, f"is no part of {format.name} weights, so their scheme is not served")


def fit_scheme(scheme: Scheme, projections: Sequence[Projection]) -> Scheme:
    """One group fits any size that is large enough, so an expert's other projections say which it is."""
    sizes = {each.format.group_size for each in projections if isinstance(each.format, Int4)}
    return scheme._replace(group_sizes=[max(sizes)]) if len(sizes) == 2 and WHOLE_ROW in sizes else scheme


def read_projection(stored: Stored, scheme: Scheme) -> Projection:
    """The tensors decide the format, since a checkpoint may leave some layers in bf16."""
    if "weight_global_scale" in stored:
        stored.refuse("weight_global_scale", "belongs to compressed-tensors' NVFP4, which is not served; ModelOpt's is")
    if "qweight" in stored:
        return _read_gptq_or_awq(stored, scheme)
    if "weight_packed" in stored:
        return _read_compressed_int4(stored, scheme)
    if "blocks" in stored:
        return _read_mxfp4(stored)
    weight = stored.take("weight", (*FLOATS, E4M3, torch.int8, torch.uint8), ("outputs", "inputs"))
    if weight.dtype in FLOATS:
        return Projection(Dense(), (weight,), weight.shape[1])
    return _read_nvfp4(stored, weight) if weight.dtype == torch.uint8 else _read_8_bit(stored, scheme, weight)


def _read_8_bit(stored: Stored, scheme: Scheme, weight: Tensor) -> Projection:
    (n, k), fp8 = weight.shape, weight.dtype == E4M3
    blocks = Fp8Block.of(scheme.block_shape or (128, 128), "the config's block size")
    grid = (ceil_div(n, blocks.block_n), ceil_div(k, blocks.block_k))
    shapes: list[Shape] = [*_ONE_NUMBER, (n,), (n, 1), *[grid] * fp8]
    if "weight_zero_point" in stored and stored.take("weight_zero_point", _ANY, *shapes).float().any():
        stored.refuse("weight_zero_point", "is not zero, and asymmetric 8-bit weights are not served")
    # Despite its name, this scale multiplies the codes too.
    inverse = fp8 and ("weight_scale_inv" in stored or (scheme.method == "fp8" and bool(scheme.block_shape)))
    if inverse and scheme.block_shape:
        shapes = [grid]
    scales = stored.take("weight_scale_inv" if inverse else "weight_scale", _SCALES, *shapes).float()
    # A small matrix is one block, and its one number could be of either format.
    if fp8 and scales.shape == grid and (scales.numel() > 1 or inverse or scheme.block_shape):
        return Projection(blocks, (weight, scales), k)
    return Projection(Fp8() if fp8 else Int8(), (weight, scales.flatten().expand(n)), k)


def _read_compressed_int4(stored: Stored, scheme: Scheme) -> Projection:
    words = stored.take("weight_packed", (torch.int32, torch.uint8), ("outputs", "inputs / 8"))
    if words.dtype == torch.uint8:
        stored.refuse("weight_packed", "is uint8, as in compressed-tensors' MXFP4, which is not served")
    n, k = (
        stored.take("weight_shape", INDICES, (2,)).tolist()
        if "weight_shape" in stored
        else (len(words), 8 * words.shape[1])
    )
    if words.shape != (n, ceil_div(k, 8)):
        bits = 32 * words.shape[1] / max(k, 1)
        stored.refuse(
            "weight_packed",
            f"has shape {list(words.shape)} for [{n}, {k}] weights, or {bits:.2g} bits each; only 4 are served",
        )
    scales = stored.take("weight_scale", FLOATS, (n, "groups"))
    size, zeros = _group_size(stored, "weight_scale", k, scales.shape[1], scheme), None
    _require_in_order(stored, "weight_g_idx", k, size)
    if "weight_zero_point" in stored or scheme.symmetric is False:
        packed = stored.take("weight_zero_point", (torch.int32,), (ceil_div(n, 8), scales.shape[1]))
        zeros = split_nibbles(packed.t())[:, :n].t()
    return _int4(split_nibbles(words)[:, :k], scales, zeros, size)


def _read_gptq_or_awq(stored: Stored, scheme: Scheme) -> Projection:
    words = stored.take("qweight", (torch.int32,), ("rows", "columns"))
    scales = stored.take("scales", FLOATS, ("groups", "outputs"))
    groups, n = scales.shape
    awq = scheme.method == "awq" if scheme.method in ("awq", "gptq") else words.shape[1] != n
    if words.shape[1] * (8 if awq else 1) != n:
        layout = "AWQ's [K, N / 8]" if awq else "GPTQ's [K / 8, N]"
        stored.refuse(
            "scales", f"has shape {[groups, n]}, which does not fit a qweight of {list(words.shape)}, {layout}"
        )
    nibbles = _awq_columns(words).t() if awq else split_nibbles(words.t())
    size = _group_size(stored, "scales", nibbles.shape[1], groups, scheme)
    _require_in_order(stored, "g_idx", nibbles.shape[1], size)
    if not awq and scheme.symmetric is None:
        stored.refuse("qzeros", "has two meanings in GPTQ; pass the quantization_config, with its `sym`")
    zeros = None
    if "qzeros" in stored or not scheme.symmetric:
        packed = stored.take("qzeros", (torch.int32,), (groups, ceil_div(n, 8)))
        if awq:
            zeros = _awq_columns(packed).t()
        elif not scheme.symmetric:
            zeros = split_nibbles(packed)[:, :n].t() + int(scheme.zeros_less_one)
    return _int4(nibbles, scales.t(), zeros, size)


def _awq_columns(words: Tensor) -> Tensor:
    return split_nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)


def _group_size(stored: Stored, name: str, k: int, groups: int, scheme: Scheme) -> int:
    sizes = scheme.group_sizes or [WHOLE_ROW, *GROUP_SIZES, k // max(groups, 1)]
    fitting = [size for size in sizes if groups == (ceil_div(k, size) if size > 0 else 1)]
    if not fitting:
        expected = " or ".join(map(str, scheme.group_sizes)) or "16 to 128"
        stored.refuse(name, f"has {groups} groups for {k} inputs; expected a group size of {expected}")
    size = next((size for size in fitting if k % size == 0), fitting[0])
    if size != WHOLE_ROW and (size < 16 or size % 16):
        stored.refuse(name, f"has groups of {size} inputs, and only multiples of 16 are served")
    return size


def _require_in_order(stored: Stored, name: str, k: int, size: int) -> None:
    if name in stored:
        groups = stored.take(name, INDICES, (k,), (0,))
        if (groups != torch.arange(len(groups), device=groups.device) // (size if size > 0 else k)).any():
            stored.refuse(name, "is shuffled, and activation order (desc_act, actorder) is not served")


def _int4(nibbles: Tensor, scales: Tensor, zeros: Tensor | None, size: int) -> Projection:
    k, ours = nibbles.shape[1], our_group_size(size)
    grids = [scales] if zeros is None else [scales, zeros]
    if ours != size:
        grids = [grid.repeat_interleave(size // ours, 1)[:, : ceil_div(k, ours)] for grid in grids]
    return Projection(Int4(ours, int(zeros is not None)), (pack(nibbles), *grids), k)


def _read_mxfp4(stored: Stored) -> Projection:
    blocks = stored.take("blocks", (torch.uint8,), ("outputs", "inputs / 32", 16))
    scales = stored.take("scales", (torch.uint8,), blocks.shape[:2])
    return Projection(Mxfp4(), (pack(split_nibbles(blocks.flatten(1))), scales), 32 * blocks.shape[1])


def _read_nvfp4(stored: Stored, weight: Tensor) -> Projection:
    n, k = len(weight), 2 * weight.shape[1]
    second = stored.take("weight_scale_2", FLOATS, *_ONE_NUMBER).float().flatten().expand(n)
    scales = stored.take("weight_scale", (E4M3,), (n, ceil_div(k, Nvfp4.group_size)))
    return Projection(Nvfp4(), (pack(split_nibbles(weight)), scales, second), k)
