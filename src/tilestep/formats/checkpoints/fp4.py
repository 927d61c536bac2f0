"""Reading MXFP4 and NVFP4 projections. Every writer puts two codes in a byte, the first in its low half."""

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS
from tilestep._core.intmath import ceil_div
from tilestep.formats.checkpoints.stored import Loaded, Stored, for_each_row
from tilestep.formats.fp4 import Mxfp4, Nvfp4
from tilestep.formats.inputs import E4M3
from tilestep.formats.nibbles import pack, split_nibbles
from tilestep.formats.schemes import Scheme

# torch 2.7 has no dtype for pairs of e2m1.
BYTES = (torch.uint8, torch.int8, getattr(torch, "float4_e2m1fn_x2", torch.uint8))
_E8M0 = torch.float8_e8m0fnu


def read_mxfp4(stored: Stored, scheme: Scheme) -> Loaded:
    if "blocks" in stored:  # As in gpt-oss.
        octets = stored.take("blocks", (torch.uint8,), ("outputs", "inputs / 32", 16)).flatten(1)
        name = "scales"
    else:
        octets, name = _octets(stored), stored.spelling("weight_scale", "scale", "weight_scale_inv")
    n, k = len(octets), 2 * octets.shape[1]
    scales = stored.take(name, (torch.uint8, _E8M0, *FLOATS), (n, ceil_div(k, Mxfp4.group_size)))
    if scales.dtype in FLOATS:
        scales, floats = scales.to(_E8M0), scales
        if not torch.equal(scales.float(), floats.float()):
            stored.refuse(name, "holds numbers that are no powers of two, so these weights are not MXFP4")
    if not scales.is_meta and (scales.view(torch.uint8) == 255).any():
        stored.refuse(name, "holds the byte 255, which stands for NaN")
    return Loaded(Mxfp4(), (pack(split_nibbles(octets)), scales.view(torch.uint8)), k)


def read_nvfp4(stored: Stored, scheme: Scheme) -> Loaded:
    """ModelOpt's weight_scale_2 multiplies the weights, and compressed-tensors' weight_global_scale divides them."""
    octets = _octets(stored)
    n, k = len(octets), 2 * octets.shape[1]
    name = "weight_global_scale" if "weight_packed" in stored else "weight_scale_2"
    second = stored.take(name, FLOATS, *stored.numbers()).float()
    if name == "weight_global_scale" and not (second := 1 / second).is_meta and not second.isfinite().all():
        stored.refuse(name, "is 0 or NaN, and the weights are divided by it")
    scales = stored.take("weight_scale", (E4M3,), (n, ceil_div(k, Nvfp4.group_size)))
    return Loaded(Nvfp4(), (pack(split_nibbles(octets)), scales, for_each_row(second, n)), k)


def _octets(stored: Stored) -> Tensor:
    return stored.take(stored.spelling("weight", "weight_packed"), BYTES, ("outputs", "inputs / 2")).view(torch.uint8)
