"""Random weights that load a server as trained ones would. This runs inside vLLM's workers.

vLLM's own dummy weights are tiny and alike in every layer, so tokens crowd on a few experts and no layer changes the
result. Here every matrix keeps its input's size, and the embeddings weigh about as much as all the layers together.
Each token then takes experts of its own, and a wrong kernel still moves the log probabilities.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

# A sharp router gives its last choice little weight, so a near tie that rounding flips does not change much.
_ROUTER_GAIN = 3.0
_FP8_RMS = 64.0
# The root mean square of the codes that `_draw` makes. An int32 holds eight 4-bit ones.
_CODE_RMS = {torch.float8_e4m3fn: _FP8_RMS, torch.int8: 73.6, torch.int32: 4.6}
_ZERO_POINTS = 0x77777777


def redraw(model: torch.nn.Module, layers: int) -> None:
    """Overwrite the embeddings, matrices and decays. A tensor's values depend only on its name and shape."""
    for path, module in model.named_modules():
        parameters = {name: parameter.data for name, parameter in module.named_parameters(recurse=False)}
        for name, tensor in parameters.items():
            if tensor.is_meta:
                continue
            random = torch.Generator(tensor.device).manual_seed(zlib.crc32(f"{path}.{name}".encode()))
            if name == "A_log":  # Slow decays, so that a recurrent state matters.
                tensor.uniform_(0.01, 0.1, generator=random).log_()
            elif "embed" in path.rpartition(".")[2] and name == "weight":
                tensor.normal_(0, layers**0.5, generator=random)
            elif (inputs := _fan_in(module, name)) and "bias" not in name:
                gain = _ROUTER_GAIN if path.endswith((".gate", ".router")) else 1
                _draw(name, tensor, parameters, gain / inputs**0.5, random)


def _fan_in(module: Any, name: str) -> int | None:
    if name.startswith(("w13_", "w2_")) and (config := getattr(module, "moe_config", None)):
        return config.hidden_dim if name.startswith("w13_") else config.intermediate_size_per_partition * config.tp_size
    return getattr(module, "input_size", None) or getattr(module, "embedding_dim", None)


def _draw(name: str, tensor: Tensor, siblings: dict[str, Tensor], size: float, random: torch.Generator) -> None:
    """One tensor of a matrix whose weights are to have the root mean square `size`. Unknown ones are left alone."""
    if name.endswith(("weight", "weight_packed")):
        if tensor.dtype == torch.float8_e4m3fn:
            wide = torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, _FP8_RMS, generator=random)
            tensor.copy_(wide.clamp_(-448, 448))
        elif tensor.dtype == torch.int8:
            tensor.random_(-127, 128, generator=random)
        elif tensor.dtype == torch.int32:
            tensor.random_(-(2**31), 2**31, generator=random)
        elif tensor.is_floating_point() and tensor.element_size() > 1:
            tensor.normal_(0, size, generator=random)
    elif "input_scale" in name:
        tensor.fill_(1 / 16)
    elif "zero" in name and tensor.dtype == torch.int32:
        tensor.fill_(_ZERO_POINTS)
    elif "scale" in name and tensor.is_floating_point() and tensor.element_size() > 1:
        codes = [codes.dtype for other, codes in siblings.items() if other.endswith(("weight", "weight_packed"))]
        if codes and codes[0] in _CODE_RMS:  # The scales differ, so that a kernel which reads the wrong one shows.
            tensor.uniform_(0.5, 1.5, generator=random).mul_(size / _CODE_RMS[codes[0]])
