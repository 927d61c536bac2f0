"""Gathering one layer's experts from a checkpoint's tensors."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS
from tilestep.formats.checkpoints import Projection, Stored, fit_scheme, read_projection
from tilestep.formats.schemes import Scheme, read_scheme
from tilestep.moe.weights.layout import Layout

_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_OF_ONE_EXPERT = re.compile(r"(\d+)\.(gate_proj|up_proj|gate_up_proj|down_proj|w[123])\.(\w+)")
_STACKED = re.compile(r"(gate_up_proj|up_proj|down_proj)(?:[._](\w+))?")
# For each projection and expert: the start of its tensors' names, and the tensors by the rest of their names.
_Found = dict[str, dict[int, tuple[str, dict[str, Tensor]]]]


class _Read(NamedTuple):
    prefix: str
    projection: Projection
    bias: Tensor | None


@torch.no_grad()
def read_layer(tensors: Mapping[str, Tensor], quantization_config: Any) -> tuple[Layout, list[Tensor]]:
    """A layout and its banks. One expert is converted at a time, so that the temporaries stay small."""
    scheme, (found, interleaved) = read_scheme(quantization_config), _sort_by_expert(tensors)
    inner = (
        ["gate_up_proj"]
        if "gate_up_proj" in found
        else ["gate_proj", "up_proj"]
        if "gate_proj" in found
        else ["up_proj"]
    )
    names, count = [*inner, "down_proj"], 1 + max(max(experts) for experts in found.values())
    for name in sorted(found.keys() - set(names)):
        raise ValueError(f"tensors has both gate_up_proj and {name}; expected one or the other")
    biased = any("bias" in parts for experts in found.values() for _, parts in experts.values())
    scheme = fit_scheme(scheme, [_read(found, name, 0, scheme, biased).projection for name in names])
    first: list[_Read] = []
    banks: list[Tensor] = []
    for expert in range(count):
        read = [_read(found, name, expert, scheme, biased) for name in names]
        first = first or read
        _require_alike(read, first)
        w13, w2 = (
            [[*each.projection.parts, *[each.bias] * biased] for each in side] for side in (read[:-1], read[-1:])
        )
        pieces: list[Any] = [
            piece for pair in zip(zip(*w13, strict=True), zip(*w2, strict=True), strict=True) for piece in pair
        ]
        banks = banks or [rows[0].new_empty(count, len(rows) * len(rows[0]), *rows[0].shape[1:]) for rows in pieces]
        for bank, rows in zip(banks, pieces, strict=True):
            for place, piece in zip(bank[expert].chunk(len(rows)), rows, strict=True):
                place.copy_(piece)
    return Layout(first[0].projection.format, inner != ["up_proj"], interleaved, biased), banks


def _sort_by_expert(tensors: Mapping[str, Tensor]) -> tuple[_Found, bool]:
    """Also whether gate and up rows alternate."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict of tensors by name, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError('tensors is empty; expected names such as "0.gate_proj.weight"')
    found: _Found = {}
    transposed = _is_transposed(tensors)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if match := _OF_ONE_EXPERT.fullmatch(str(name)):
            projection, part, experts = _MIXTRAL.get(match[2], match[2]), match[3], {int(match[1]): tensor}
            prefix = f"{match[1]}.{match[2]}."
        elif (match := _STACKED.fullmatch(str(name))) and tensor.dim() and len(tensor):
            projection, part, prefix = match[1], match[2] or "weight", f"each expert's {match[1]}_"
            experts = dict(enumerate(tensor.mT if transposed and part == "weight" else tensor))
            part = "weight_scale_inv" if part == "scale_inv" else part
        else:
            raise ValueError(f'tensors has {name!r}; expected the names below "experts.", such as "0.gate_proj.weight"')
        for expert, piece in experts.items():
            parts = found.setdefault(projection, {}).setdefault(expert, (prefix, {}))[1]
            if parts.setdefault(part, piece) is not piece:
                raise ValueError(f"tensors has {name} under two names")
    devices = {tensor.device: name for name, tensor in tensors.items() if not name.endswith("weight_shape")}
    if len(devices) > 1:
        raise ValueError(
            " and ".join(f"{name} is on {device}" for device, name in devices.items()) + "; expected one device"
        )
    return found, "gate_up_proj_blocks" in tensors or (transposed and "gate_up_proj_bias" in tensors)


def _is_transposed(tensors: Mapping[str, Any]) -> bool:
    """gpt-oss and Llama 4 stack their floats as [experts, inputs, outputs]. gpt-oss, with biases, also interleaves."""
    inner, down = (list(getattr(tensors.get(name), "shape", ())) for name in ("gate_up_proj", "down_proj"))
    return len(inner) == len(down) == 3 and (inner[1], inner[2]) == (down[2], 2 * down[1])


def _read(found: _Found, name: str, expert: int, scheme: Scheme, biased: bool) -> _Read:
    if expert not in found.get(name, ()):
        mixtral = next((short for short, usual in _MIXTRAL.items() if usual == name), None)
        raise ValueError(f"{expert}.{name}{f' (or {expert}.{mixtral})' if mixtral else ''} is missing from tensors")
    stored = Stored(*found[name][expert])
    projection, bias = read_projection(stored, scheme), None
    if biased:
        codes = projection.parts[0]
        wanted = any("bias" in parts for _, parts in found[name].values())
        bias = (
            stored.take("bias", FLOATS, (len(codes),)).float()
            if wanted
            else codes.new_zeros(len(codes), dtype=torch.float32)
        )
    stored.require_all_read(projection.format)
    return _Read(stored.prefix, projection, bias)


def _require_alike(read: Sequence[_Read], first: Sequence[_Read]) -> None:
    """Every projection must have the format of the first expert's first, and the sizes that that one implies."""
    model = first[0]
    rows, hidden = len(model.projection.parts[0]), model.projection.k
    intermediate, odd = divmod(rows, 2 if "gate_up_proj" in model.prefix else 1)
    if odd:
        raise ValueError(f"{model.prefix[:-1]} has {rows} outputs; expected as many for gate as for up")
    for each in read:
        name, (format, parts, k) = each.prefix[:-1], each.projection
        dtypes, expected = ([part.dtype for part in one.projection.parts] for one in (each, model))
        if format != model.projection.format or dtypes != expected:
            raise ValueError(
                f"{name} is {format.key} in {dtypes}, and {model.prefix[:-1]} is {model.projection.format.key} in "
                f"{expected}; a layer's experts must have one format"
            )
        shape = (hidden, intermediate) if each is read[-1] else (rows, hidden)
        if (len(parts[0]), k) != shape:
            raise ValueError(
                f"{name} has {len(parts[0])} outputs and {k} inputs; expected {shape[0]} and {shape[1]}, "
                f"to match {model.prefix[:-1]}"
            )
