"""`read_linear` gathers one dense layer from a checkpoint's tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS
from tilestep.formats.checkpoints import Loaded, Stored, check_named_tensors, checked_prefix, read_projection
from tilestep.formats.schemes import read_quantization

# ModelOpt and Quark keep the scales of a quantised KV cache beside the weights of k_proj and v_proj.
_CACHE_SCALES = ("k_scale", "v_scale", "output_scale")


def read_linear(
    tensors: Mapping[str, Tensor], quantization_config: Any, prefix: str | None
) -> tuple[Loaded, Tensor | None]:
    """Return the weight and the bias, as contiguous copies."""
    module, quantization = checked_prefix(prefix), read_quantization(quantization_config)
    check_named_tensors(tensors, "weight")
    for name in tensors:
        if not isinstance(name, str) or "." in name:
            raise ValueError(f'tensors has {name!r}; expected the names below the module\'s, such as "weight"')
    label = f"{module or 'projection'}."
    weights = {name: tensor.detach() for name, tensor in tensors.items() if name not in ("bias", *_CACHE_SCALES)}
    if not weights:
        raise ValueError(f'tensors has only {", ".join(tensors)}; expected a weight too, such as "weight" or "qweight"')
    loaded, bias = read_projection(Stored(label, weights), quantization, module), None
    if "bias" in tensors:
        bias = _copy(Stored(label, tensors).take("bias", FLOATS, (len(loaded.parts[0]),)))
    return loaded._replace(parts=tuple(map(_copy, loaded.parts))), bias


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
