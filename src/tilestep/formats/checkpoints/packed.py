"""Reading integers that are packed several to an element: compressed-tensors', GPTQ's, AWQ's, Quark's and W4AFP8's."""

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, INDICES
from tilestep._core.intmath import ceil_div
from tilestep.formats.checkpoints.eight_bit import int8_in_groups, int8_with_scales
from tilestep.formats.checkpoints.groups import group_size, regrouped, require_in_order
from tilestep.formats.checkpoints.stored import ONE_NUMBER, Loaded, Stored
from tilestep.formats.int4 import SYMMETRIC_ZERO, WHOLE_ROW, Int4, our_group_size
from tilestep.formats.nibbles import pack, split_nibbles
from tilestep.formats.schemes import Scheme

# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
# GPTQ's first checkpoint format subtracts a 1 in every field from each word of zero points. A zero point of 0 thus
# borrows from the next, so the word must be put right before it is split.
_GPTQ_ONES = {4: 0x11111111, 8: 0x01010101}


def read_compressed(stored: Stored, scheme: Scheme) -> Loaded:
    words = stored.take("weight_packed", (torch.int32,), ("outputs", "words"))
    shape = stored.take("weight_shape", INDICES, (2,)).tolist() if "weight_shape" in stored else None
    bits = 8 if scheme.codes == "int8" else 4
    n, k = shape or (len(words), 32 // bits * words.shape[1])
    if words.shape != (n, ceil_div(k * bits, 32)):
        found = f"{32 * words.shape[1] / max(k, 1):.2g} bits each"
        hint = "; 8 bits need their quantization_config" * (scheme.codes is None)
        stored.refuse(
            "weight_packed", f"has shape {list(words.shape)} for [{n}, {k}] weights, or {found}; expected {bits}{hint}"
        )
    if bits == 8:
        loaded = int8_with_scales(stored, scheme, _signed_bytes(words)[:, :k])
        require_in_order(stored, "weight_g_idx", k, scheme.group_size or WHOLE_ROW)
        return loaded
    scales = stored.take("weight_scale", FLOATS, (n, "groups"), *ONE_NUMBER)
    scales = scales.reshape(1, 1).expand(n, 1) if scales.numel() == 1 else scales
    size, zeros = group_size(stored, "weight_scale", k, scales.shape[1], scheme), None
    require_in_order(stored, "weight_g_idx", k, size)
    if "weight_zero_point" in stored or scheme.symmetric is False:
        packed = stored.take("weight_zero_point", (torch.int32,), (ceil_div(n, 8), scales.shape[1]))
        zeros = split_nibbles(packed.t())[:, :n].t()
    return _int4(split_nibbles(words)[:, :k], scales, zeros, size)


def read_gptq_or_awq(stored: Stored, scheme: Scheme) -> Loaded:
    words = stored.take("qweight", (torch.int32,), ("rows", "columns"))
    scales = stored.take("scales", FLOATS, ("groups", "outputs")).t()
    n, groups = scales.shape
    awq = scheme.packing == "awq" if scheme.packing else words.shape[1] != n
    if words.shape[1] * (8 if awq else 1) != n:
        layout = "AWQ's [K, N / 8]" if awq else "GPTQ's [K / 8, N]"
        stored.refuse(
            "scales", f"has shape {[groups, n]}, which does not fit a qweight of {list(words.shape)}, {layout}"
        )
    if not awq and scheme.packing not in ("gptq", "gptq_v2"):
        stored.refuse("qzeros", "has two meanings in GPTQ; pass the quantization_config that GPTQ wrote")
    bits = 8 if scheme.codes == "int8" else 4
    codes = _awq_columns(words).t() if awq else _signed_bytes(words.t()) if bits == 8 else split_nibbles(words.t())
    size = group_size(stored, "scales", codes.shape[1], groups, scheme, bits)
    require_in_order(stored, "g_idx", codes.shape[1], size)
    zeros = None
    if "qzeros" in stored or scheme.symmetric is False or (awq and not scheme.symmetric):
        packed = stored.take("qzeros", (torch.int32,), (groups, ceil_div(n * bits, 32)))
        zeros = _awq_columns(packed).t() if awq else _gptq_zeros(packed, n, bits, scheme)
    if bits == 4:
        return _int4(codes, scales, zeros, size)
    if zeros is not None:
        stored.refuse("qzeros", "is not 128 throughout, and asymmetric 8-bit weights are not served")
    return int8_in_groups(codes, scales, size, weight_only=True)


def _gptq_zeros(packed: Tensor, n: int, bits: int, scheme: Scheme) -> Tensor | None:
    """[N, groups], or None if they are symmetric. Where the config does not say so, the stored values do."""
    # Some writers fill a symmetric layer's zero points with a value that means nothing.
    if scheme.symmetric and bits == 4 and len(split_nibbles(packed)[:, :n].unique()) == 1:
        return None
    packed = packed + _GPTQ_ONES[bits] if scheme.packing == "gptq" else packed
    zeros = (split_nibbles(packed) if bits == 4 else _signed_bytes(packed))[:, :n].t()
    # Zero points that vary are never ignored, even if the config calls this module symmetric.
    usual = zeros[:1, :1] if scheme.symmetric else SYMMETRIC_ZERO if bits == 4 else 0
    return None if scheme.symmetric is not False and (zeros == usual).all() else zeros


def read_quark_int4(stored: Stored, scheme: Scheme) -> Loaded:
    """The tensors have AWQ's shapes. The columns are in AWQ's order or their own, and may be signed."""
    if not (scheme.packing or "").startswith("quark"):
        stored.refuse("weight", "is int32, as Quark packs int4; pass the quantization_config that Quark wrote")
    _, order, kind = str(scheme.packing).split("_")
    words = stored.take("weight", (torch.int32,), ("inputs", "outputs / 8"))
    scales = stored.take("weight_scale", FLOATS, ("groups", "outputs")).t()
    if ceil_div(len(scales), 8) != words.shape[1]:
        stored.refuse("weight_scale", f"has {len(scales)} outputs, which do not fit a weight of {list(words.shape)}")

    def unpacked(packed: Tensor) -> Tensor:
        nibbles = (_awq_columns(packed) if order == "reorder" else split_nibbles(packed))[:, : len(scales)].t()
        return nibbles ^ SYMMETRIC_ZERO if kind == "int4" else nibbles

    zeros = None
    if "weight_zero_point" in stored or not scheme.symmetric:
        zeros = unpacked(stored.take("weight_zero_point", (torch.int32,), (scales.shape[1], words.shape[1])))
        zeros = None if scheme.symmetric and (zeros == SYMMETRIC_ZERO).all() else zeros
    return _int4(
        unpacked(words), scales, zeros, group_size(stored, "weight_scale", len(words), scales.shape[1], scheme)
    )


def read_signed_int4(stored: Stored, scheme: Scheme) -> Loaded:
    """W4AFP8 holds two signed codes in each byte."""
    nibbles = split_nibbles(stored.take("weight", (torch.int8,), ("outputs", "inputs / 2"))) ^ SYMMETRIC_ZERO
    scales = stored.take("weight_scale_inv", FLOATS, (len(nibbles), "groups"))
    size = group_size(stored, "weight_scale_inv", nibbles.shape[1], scales.shape[1], scheme)
    return _int4(nibbles, scales, None, size)


def _awq_columns(words: Tensor) -> Tensor:
    return split_nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)


def _signed_bytes(words: Tensor) -> Tensor:
    """Every byte of the last axis less 128, lowest first."""
    return (words.new_empty(words.shape).copy_(words).view(torch.uint8) ^ 128).view(torch.int8)


def _int4(nibbles: Tensor, scales: Tensor, zeros: Tensor | None, size: int) -> Loaded:
    k, ours = nibbles.shape[1], our_group_size(size)
    grids = [regrouped(grid, size, ours, k) for grid in ([scales] if zeros is None else [scales, zeros])]
    return Loaded(Int4(ours, int(zeros is not None)), (pack(nibbles), *grids), k)
