"""`read_layer` gathers one layer's experts from a checkpoint's tensors."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.checkpoints import (
    Loaded,
    Stored,
    check_named_tensors,
    checked_prefix,
    common_format,
    converted,
    read_projection,
)
from tilestep.formats.fp8 import Fp8Block
from tilestep.formats.schemes import Quantization, read_quantization
from tilestep.moe.weights.layout import MAX_EXPERTS, Layout

_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_OF_ONE_EXPERT = re.compile(r"([0-9]{1,18})\.(gate_proj|up_proj|gate_up_proj|down_proj|w[123])\.(\w+)")
_STACKED = re.compile(r"(gate_up_proj|up_proj|down_proj)(?:[._](\w+))?")
_STACKED_PARTS = {"scale_inv": "weight_scale_inv", "scale": "weight_scale"}


class _Module(NamedTuple):
    """A module is one projection of one expert."""

    name: str  # Below "experts.", such as "3.w1", or "gate_up_proj" if it is stacked.
    prefix: str  # The start of its tensors' names in errors.
    tensors: dict[str, Tensor]  # By the rest of their names.


_Found = dict[str, dict[int, _Module]]


class _Read(NamedTuple):
    prefix: str
    loaded: Loaded
    bias: Tensor | None


@torch.no_grad()
def read_layer(
    tensors: Mapping[str, Tensor], quantization_config: Any, prefix: str | None
) -> tuple[Layout, list[Tensor]]:
    """Return a layout and its banks. One expert is converted at a time, so that the temporaries stay small."""
    prefix, quantization = checked_prefix(prefix), read_quantization(quantization_config)
    found, interleaved = _sort_by_expert(tensors)
    layer = _Layer(found, quantization, prefix)
    if quantization.method == "quark" and "0.gate_up_proj.bias" in tensors:
        raise ValueError(
            "0.gate_up_proj has a bias, as in gpt-oss, whose rows alternate; Quark's gpt-oss is not served"
        )
    format, banks = layer.read(layer.names[0], 0).loaded.format, None
    while banks is None:
        format, banks = layer.stack(format)
    if interleaved and isinstance(format, Fp8Block):
        raise ValueError("gate_up_proj has a grid of blocks over rows that alternate, which is not served")
    return Layout(format, layer.names[0] != "up_proj", interleaved, layer.biased), banks


class _Layer:
    """In this layer, every expert has every projection."""

    def __init__(self, found: _Found, quantization: Quantization, prefix: str | None) -> None:
        self.found, self.quantization, self.prefix = found, quantization, prefix
        # Mixtral's w3 is only ever the partner of a w1.
        gated = "gate_proj" in found or any(m.name.endswith(".w3") for m in found.get("up_proj", {}).values())
        inner = ["gate_up_proj"] if "gate_up_proj" in found else ["gate_proj", "up_proj"] if gated else ["up_proj"]
        self.names, self.count = [*inner, "down_proj"], 1 + max(max(experts) for experts in found.values())
        for name in sorted(found.keys() - set(self.names)):
            raise ValueError(f"tensors has both gate_up_proj and {name}; expected one or the other")
        for expert in range(self.count):  # It ends at the first gap, however large the last number is.
            for name in self.names:
                if expert not in found.get(name, ()):
                    other = "".join(f" (or {expert}.{short})" for short, usual in _MIXTRAL.items() if usual == name)
                    raise ValueError(
                        f"{expert}.{name}{other} is missing from tensors, which names experts up to {self.count - 1}"
                    )
        self.with_bias = {name for name in found if any("bias" in module.tensors for module in found[name].values())}
        self.biased = bool(self.with_bias)

    def read(self, name: str, expert: int) -> _Read:
        module = self.found[name][expert]
        weights = {part: tensor for part, tensor in module.tensors.items() if part != "bias"}
        stored = Stored(module.prefix, weights, fused=name == "gate_up_proj")
        loaded = read_projection(stored, self.quantization, self.prefix and f"{self.prefix}.{module.name}")
        codes, bias = loaded.parts[0], None
        if name in self.with_bias:
            bias = Stored(module.prefix, module.tensors).take("bias", FLOATS, (len(codes),)).float()
        elif self.biased:
            bias = codes.new_zeros(len(codes), dtype=torch.float32)
        return _Read(module.prefix, loaded, bias)

    def stack(self, format: WeightFormat) -> tuple[WeightFormat, list[Tensor] | None]:
        """Return the format and its banks or, if a projection needs a finer format, that one and None."""
        first: list[_Read] = []
        banks: list[Tensor] = []
        for expert in range(self.count):
            read = [self.read(name, expert) for name in self.names]
            for index, each in enumerate(read):
                if (common := common_format(format, each.loaded.format)) == format:
                    read[index] = each._replace(loaded=converted(each.loaded, format, "gate_up_proj" in each.prefix))
                elif common is not None:
                    return common, None
            first = first or read
            _require_alike(read, first)
            w13, w2 = ([[*e.loaded.parts, *[e.bias] * self.biased] for e in side] for side in (read[:-1], read[-1:]))
            pieces: list[Any] = [
                piece for pair in zip(zip(*w13, strict=True), zip(*w2, strict=True), strict=True) for piece in pair
            ]
            banks = banks or [r[0].new_empty(self.count, len(r) * len(r[0]), *r[0].shape[1:]) for r in pieces]
            for bank, rows in zip(banks, pieces, strict=True):
                for place, piece in zip(bank[expert].chunk(len(rows)), rows, strict=True):
                    place.copy_(piece)
        return format, banks


def _sort_by_expert(tensors: Mapping[str, Tensor]) -> tuple[_Found, bool]:
    """Return the modules by projection and expert, and whether gate and up rows alternate."""
    check_named_tensors(tensors, "0.gate_proj.weight")
    found: _Found = {}
    transposed = _is_transposed(tensors)
    for name, tensor in tensors.items():
        if match := _OF_ONE_EXPERT.fullmatch(str(name)):
            projection, part, experts = _MIXTRAL.get(match[2], match[2]), match[3], {int(match[1]): tensor}
            module = f"{match[1]}.{match[2]}"
            prefix = f"{module}."
        elif (match := _STACKED.fullmatch(str(name))) and tensor.dim() and len(tensor):
            if len(tensor) > MAX_EXPERTS:
                raise ValueError(f"{name} has {len(tensor)} experts; expected up to {MAX_EXPERTS}")
            module = projection = match[1]
            part, prefix = _STACKED_PARTS.get(match[2], match[2] or "weight"), f"each expert's {module}_"
            turned = transposed and tensor.dim() == 3 and not _is_by_row(part, tensor, tensors.get(module))
            experts = dict(enumerate(tensor.mT if turned else tensor))
        else:
            raise ValueError(f'tensors has {name!r}; expected the names below "experts.", such as "0.gate_proj.weight"')
        for expert, piece in experts.items():
            parts = found.setdefault(projection, {}).setdefault(expert, _Module(module, prefix, {})).tensors
            if parts.setdefault(part, piece) is not piece:
                raise ValueError(f"tensors has {name} under two names")
    return found, "gate_up_proj_blocks" in tensors or (transposed and "gate_up_proj_bias" in tensors)


def _is_transposed(tensors: Mapping[str, Any]) -> bool:
    """gpt-oss and Llama 4 stack their floats as [experts, inputs, outputs]. gpt-oss, with biases, also interleaves."""
    inner, down = (list(getattr(tensors.get(name), "shape", ())) for name in ("gate_up_proj", "down_proj"))
    return len(inner) == len(down) == 3 and (inner[1], inner[2]) == (down[2], 2 * down[1])


def _is_by_row(part: str, scales: Tensor, transposed_weight: Any) -> bool:
    """Scales are transposed with their weights, except that FBGEMM keeps down_proj's as [experts, outputs, 1]."""
    return part != "weight" and scales.shape[1:] == (*getattr(transposed_weight, "shape", ())[2:], 1)


def _require_alike(read: Sequence[_Read], first: Sequence[_Read]) -> None:
    """Every projection must have the format of the first expert's first, and the sizes that that one implies."""
    model = first[0]
    rows, hidden = len(model.loaded.parts[0]), model.loaded.k
    intermediate, odd = divmod(rows, 2 if "gate_up_proj" in model.prefix else 1)
    if odd:
        raise ValueError(f"{model.prefix[:-1]} has {rows} outputs; expected as many for gate as for up")
    for each in read:
        name, (format, parts, k) = each.prefix[:-1], each.loaded
        dtypes, expected = ([part.dtype for part in one.loaded.parts] for one in (each, model))
        if format != model.loaded.format or dtypes != expected:
            raise ValueError(
                f"{name} is {format.key} in {dtypes}, and {model.prefix[:-1]} is {model.loaded.format.key} in "
                f"{expected}; a layer's experts must have one format"
            )
        shape = (hidden, intermediate) if each is read[-1] else (rows, hidden)
        if (len(parts[0]), k) != shape:
            raise ValueError(
                f"{name} has {len(parts[0])} outputs and {k} inputs; expected {shape[0]} and {shape[1]}, "
                f"to match {model.prefix[:-1]}"
            )
