"""Random weights that load a server as trained ones would. This runs inside an engine's workers.

An engine's dummy weights are tiny and alike in every layer, so tokens crowd on a few experts and no layer changes the
result. Here every matrix keeps its input's size, and the embeddings weigh about as much as all the layers together.
A wrong kernel then still moves the log probabilities, and routing follows the embeddings.

In a trained model, neighbouring tokens share experts. So an embedding is the sum of three vectors: one that all tokens
have, one that a run of consecutive tokens has (their *topic*), and its own. The head predicts the next token in that
order, and so does a drafter, which keeps a sequence in its topic.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A sharp router gives its last choice little weight, so a near tie that rounding flips does not change much.
_ROUTER_GAIN = 3.0
# The shares of an embedding's variance. With 256 experts and 8 for each token, 2, 4 and 8 tokens of one sequence then
# take about 13, 21 and 30 experts. Published traces of Qwen3.5 have 12.7, 19.9 and 31.6.
_COMMON, _TOPIC, _OWN = 0.3, 0.4, 0.3
_TOPIC_TOKENS = 1024
# The other logits are standard normal, so this beats the largest of a million, and leaves their sum much as it is.
_NEXT_LOGIT = 10.0
_DRAFTERS_INPUTS = ("fc", "eh_proj")  # They join the token's embedding, which comes first, to the target's state.
_FP8_RMS = 64.0
# The root mean square of the codes that `_draw` makes. An int32 holds eight 4-bit ones.
_CODE_RMS = {torch.float8_e4m3fn: _FP8_RMS, torch.int8: 73.6, torch.int32: 4.18}
# NVFP4 has two e2m1 codes in a byte, an e4m3 scale for each group, and one more scale for the matrix.
_E2M1_RMS, _GROUP_SCALE = 2.93, 64.0
_ZERO_POINTS = 0x88888888 - 2**32  # Eight of 8, as an int32.


def norm_weights(model: torch.nn.Module) -> list[Tensor]:
    """Keep these as they were built. A norm is then the identity, whether that is a weight of 1 or of 0."""
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    return [weight.data for norm in norms for weight in norm.parameters(recurse=False)]


def vllm_fan_in(module: Any, name: str) -> int | None:
    """The number of inputs of the matrix to which this parameter belongs, if there is one."""
    if name.startswith(("w13_", "w2_")) and (config := getattr(module, "moe_config", None)):
        return config.hidden_dim if name.startswith("w13_") else config.intermediate_size_per_partition * config.tp_size
    return getattr(module, "input_size", None) or getattr(module, "embedding_dim", None)


def redraw(model: torch.nn.Module, layers: int, fan_in: Callable[[Any, str], int | None] = vllm_fan_in) -> None:
    """Overwrite the embeddings, matrices and decays. A tensor's values depend only on its name and shape."""
    for path, module in model.named_modules():
        parameters = {name: parameter.data for name, parameter in module.named_parameters(recurse=False)}
        for name, tensor in parameters.items():
            if tensor.is_meta:
                continue
            random = torch.Generator(tensor.device).manual_seed(zlib.crc32(f"{path}.{name}".encode()))
            leaf, is_float = path.rpartition(".")[2], tensor.is_floating_point() and tensor.element_size() > 1
            if name == "A_log":  # Slow decays, so that a recurrent state matters.
                tensor.uniform_(0.01, 0.1, generator=random).log_()
            elif name == "weight" and "embed" in leaf and tensor.dim() == 2:
                draw_embeddings(tensor, layers**0.5)
            elif name == "weight" and is_float and leaf == "lm_head":
                draw_head(tensor, random)
            elif name == "weight" and is_float and leaf in _DRAFTERS_INPUTS and fan_in(module, name) == 2 * len(tensor):
                torch.nn.init.eye_(tensor).mul_(layers**0.5)
            elif (inputs := fan_in(module, name)) and "bias" not in name:
                gain = _ROUTER_GAIN if path.endswith((".gate", ".router")) else 1
                _draw(name, tensor, parameters, gain / inputs**0.5, random)


def draw_embeddings(table: Tensor, size: float) -> None:
    """Fill [tokens, hidden] with vectors whose root mean square is `size`."""
    random = torch.Generator(table.device).manual_seed(1)
    common = torch.empty_like(table[0]).normal_(0, _COMMON**0.5, generator=random)
    _own_vectors(table).mul_(_OWN**0.5)
    for topic in table.split(_TOPIC_TOKENS):
        topic += common + torch.empty_like(common).normal_(0, _TOPIC**0.5, generator=random)
    table *= size


def draw_head(head: Tensor, random: torch.Generator) -> None:
    """Fill [tokens, hidden] so that each token's row leans towards the own vector of the token before it."""
    hidden = head.shape[1]
    lean = min(_NEXT_LOGIT / (_OWN * hidden) ** 0.5, 0.5**0.5)
    leaning = _own_vectors(head).roll(1, 0)
    head.normal_(0, (1 - lean**2) ** 0.5, generator=random).add_(leaning, alpha=lean).div_(hidden**0.5)


def _own_vectors(table: Tensor) -> Tensor:
    return table.normal_(generator=torch.Generator(table.device).manual_seed(0))


def _draw(name: str, tensor: Tensor, siblings: dict[str, Tensor], size: float, random: torch.Generator) -> None:
    """One tensor of a matrix whose weights are to have the root mean square `size`. Unknown ones are left alone."""
    if name.endswith(("weight", "weight_packed")):
        if tensor.dtype == torch.float8_e4m3fn:
            wide = torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, _FP8_RMS, generator=random)
            tensor.copy_(wide.clamp_(-448, 448))
        elif tensor.dtype == torch.int8:
            tensor.random_(-127, 128, generator=random)
        elif tensor.dtype == torch.uint8 and _is_nvfp4(siblings):
            tensor.random_(0, 256, generator=random)
        elif tensor.dtype == torch.int32:
            _draw_int4(tensor, random)
        elif tensor.is_floating_point() and tensor.element_size() > 1:
            tensor.normal_(0, size, generator=random)
    elif "input_scale" in name:
        tensor.fill_(1 / 16)
    elif "input_global_scale" in name:
        tensor.fill_(16)
    elif "scale" in name and _is_nvfp4(siblings):
        _draw_nvfp4_scales(name, tensor, size, random)
    elif "zero" in name and tensor.dtype == torch.int32:
        tensor.fill_(_ZERO_POINTS)
    elif "scale" in name and tensor.is_floating_point() and tensor.element_size() > 1:
        codes = [codes.dtype for other, codes in siblings.items() if other.endswith(("weight", "weight_packed"))]
        if codes and codes[0] in _CODE_RMS:  # The scales differ, so that a kernel which reads the wrong one shows.
            tensor.uniform_(0.5, 1.5, generator=random).mul_(size / _CODE_RMS[codes[0]])


def _draw_int4(codes: Tensor, random: torch.Generator) -> None:
    """Draw -7 to 7, stored as 1 to 15. With -8 their mean would not be 0, and would soon drown all else in a model."""
    codes.random_(-(2**31), 2**31, generator=random)
    any_bit = codes | codes >> 2
    codes |= (~(any_bit | any_bit >> 1) & 0x11111111) << 3


def _is_nvfp4(tensors: dict[str, Tensor]) -> bool:
    return any(name.endswith(("weight_scale_2", "weight_global_scale")) for name in tensors)


def _draw_nvfp4_scales(name: str, tensor: Tensor, size: float, random: torch.Generator) -> None:
    """ModelOpt multiplies by the matrix's scale, and compressed-tensors divides by it."""
    if tensor.dtype == torch.float8_e4m3fn:
        wide = torch.empty_like(tensor, dtype=torch.bfloat16)
        tensor.copy_(wide.uniform_(0.5 * _GROUP_SCALE, 1.5 * _GROUP_SCALE, generator=random))
    else:
        scale = size / (_E2M1_RMS * _GROUP_SCALE)
        tensor.fill_(1 / scale if name.endswith("global_scale") else scale)
