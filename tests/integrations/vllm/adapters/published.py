"""Writers of the published checkpoint layouts. They share no code with tilestep.

A writer takes one projection's [N, K] floats, and gives its tensors and the floats that those stand for.
"""

from functools import partial

import torch
from compressed_tensors.compressors import pack_to_int32

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu")


def spread(grid, rows, columns):
    return grid.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def peaks(weight, rows, columns):
    return weight.abs().unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))


def words(nibbles, order=range(8)):
    """Along the last axis. `order` is the value that each nibble holds, from the low end."""
    eights = nibbles.long().unflatten(-1, (-1, 8))
    return sum(eights[..., value] << 4 * place for place, value in enumerate(order)).int().contiguous()


def bf16(weight):
    return {"weight": weight.bfloat16()}, weight.bfloat16()


def int8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    codes = (weight / scales).round()
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def fp8(weight, block=(None, None), name="weight_scale", static=False):
    """A side of None spans the matrix."""
    sides = [side or size for side, size in zip(block, weight.shape, strict=True)]
    scales = peaks(weight, *sides) / 448
    codes = (weight / spread(scales, *sides)).to(E4M3)
    tensors = {"weight": codes, name: scales if any(block) else scales.reshape(())}
    return tensors | ({"input_scale": torch.tensor(0.02)} if static else {}), codes.float() * spread(scales, *sides)


def _int4(weight, group, symmetric, lowest_zero=6):
    """Nibbles, scales, zeros and what they stand for."""
    group = weight.shape[1] if group == -1 else group
    scales = (peaks(weight, 1, group) / 7).bfloat16()
    # Every zero point from 6 to 10 occurs, with no pattern that a wrong order could keep.
    zeros = torch.full(scales.shape, 8) if symmetric else scales.view(torch.int16).long() % 5 + 6
    zeros[zeros == 6] = lowest_zero
    nibbles = (weight / spread(scales, 1, group) + spread(zeros, 1, group)).round().clamp(0, 15)
    return nibbles, scales, zeros, (nibbles - spread(zeros, 1, group)) * spread(scales, 1, group)


def compressed_int4(weight, group=32, symmetric=True):
    nibbles, scales, zeros, meant = _int4(weight, group, symmetric)
    packed = pack_to_int32((nibbles - 8).to(torch.int8), 4).contiguous()
    tensors = {"weight_packed": packed, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    if not symmetric:
        tensors["weight_zero_point"] = pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0).contiguous()
    return tensors, meant


def gptq(weight, group=64, symmetric=True):
    """Its writer subtracts from whole words, so a zero point of 0 borrows from the next."""
    nibbles, scales, zeros, meant = _int4(weight, group, symmetric, lowest_zero=0)
    tensors = {"qweight": words(nibbles).t(), "scales": scales.t(), "qzeros": words(zeros.t()) - 0x11111111}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}, meant


def awq(weight, group=64):
    nibbles, scales, zeros, meant = _int4(weight, group, symmetric=False)
    codes, zeros = (words(each.t(), (0, 2, 4, 6, 1, 3, 5, 7)) for each in (nibbles, zeros))
    return {"qweight": codes, "scales": scales.t().contiguous(), "qzeros": zeros}, meant


def _e2m1(scaled):
    sizes = (scaled.abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (scaled < 0)).to(torch.uint8)
    return codes[:, 0::2] + 16 * codes[:, 1::2], E2M1[sizes] * scaled.sign()


def mxfp4(weight):
    exponents = (peaks(weight, 1, 32) / 6).log2().ceil()
    codes, values = _e2m1(weight / spread(exponents.exp2(), 1, 32))
    tensors = {"blocks": codes.unflatten(1, (-1, 16)), "scales": (exponents + 127).to(torch.uint8)}
    return tensors, values * spread(exponents.exp2(), 1, 32)


def nvfp4(weight):
    second = weight.abs().max() / 6 / 448
    scales = (peaks(weight, 1, 16) / 6 / second).to(E4M3)
    codes, values = _e2m1(weight / spread(scales.float() * second, 1, 16))
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": second, "input_scale": torch.tensor(0.02)}
    return tensors, values * spread(scales.float(), 1, 16) * second


def compressed_nvfp4(weight):
    tensors, meant = nvfp4(weight)
    stored = {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"]}
    return {**stored, "weight_global_scale": 1 / tensors["weight_scale_2"].reshape(1)}, meant


def compressed(format, weights, inputs=None):
    group = {"targets": ["re:.*experts.*"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"experts": group}}


def compressed_8_bit(type, weights, inputs):
    eight = {"type": type, "num_bits": 8, "symmetric": True}
    return compressed(f"{type}-quantized", {**eight, "dynamic": False, **weights}, {**eight, "dynamic": True, **inputs})


def packed_config(**changes):
    return compressed("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | changes)


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
_BY_CHANNEL = {"strategy": "channel"}, {"strategy": "token"}

# Each checkpoint's writer, and the `quantization_config` of its config.json.
CHECKPOINTS = {
    "bf16": (bf16, None),
    "int8": (int8, compressed_8_bit("int", *_BY_CHANNEL)),
    "fp8 by block": (
        partial(fp8, block=(128, 128), name="weight_scale_inv"),
        {**_FP8, "weight_block_size": [128, 128]},
    ),
    "fp8 by tensor": (partial(fp8, static=True), {**_FP8, "activation_scheme": "static"}),
    "compressed fp8 by block": (
        partial(fp8, block=(128, 128)),
        compressed_8_bit(
            "float", {"strategy": "block", "block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}
        ),
    ),
    "compressed fp8 by channel": (partial(fp8, block=(1, None)), compressed_8_bit("float", *_BY_CHANNEL)),
    "compressed fp8 by tensor": (
        partial(fp8, static=True),
        compressed_8_bit("float", {"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
    ),
    "modelopt fp8": (partial(fp8, static=True), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "compressed int4": (compressed_int4, packed_config()),
    "compressed int4 with zeros": (partial(compressed_int4, symmetric=False), packed_config(symmetric=False)),
    "gptq": (gptq, _GPTQ),
    "gptq by row": (partial(gptq, group=-1), {**_GPTQ, "group_size": -1}),
    "awq": (awq, _AWQ),
    "moe_wna16 gptq": (gptq, _GPTQ),
    "moe_wna16 gptq with zeros": (partial(gptq, symmetric=False), {**_GPTQ, "sym": False}),
    "moe_wna16 awq": (awq, _AWQ),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
    "nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
    "compressed nvfp4": (
        compressed_nvfp4,
        compressed(
            "nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
        ),
    ),
}
