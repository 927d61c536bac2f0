"""One real MoE layer in a safetensors file: its experts, with the inputs and routes that it saw.

Version 1 has int8 or float SwiGLU experts. Version 2 has any format's tensors, under the names that `Layout` gives
them, and its header also holds the format, the layout and the activation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilestep._core.extras import import_extra
from tilestep._core.files import FileError, check_format, replacing
from tilestep.formats import FORMATS, format_with_key
from tilestep.formats.base import WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.harness.cases import Arguments, Case, Random
from tilestep.harness.families.moe.cases import BATCH, MoeCase, copy_of, in_words
from tilestep.moe.activations import Activation
from tilestep.moe.arguments import check_experts, check_routes
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.layout import Layout

_FORMAT, _VERSION = "tilestep-layer", 2
_FLAGS = ("gated", "interleaved", "biased")


@dataclass(frozen=True)
class Layer:
    name: str
    weights: ExpertWeights
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    activation: Activation = field(default_factory=Activation)

    def write(self, path: Path) -> None:
        safetensors = import_extra("safetensors.torch")
        found = {**self.weights._named(), **{name: getattr(self, name) for name in BATCH}}
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in found.items()}
        layout = self.weights._layout
        header = {"format": _FORMAT, "version": str(_VERSION), "name": self.name, "weight_format": layout.format.key}
        header |= {flag: str(getattr(layout, flag)).lower() for flag in _FLAGS}
        header |= {"activation": self.activation.name, "swiglu_limit": str(self.activation.limit)}
        data = safetensors.save(tensors, header)
        with replacing(path) as temporary:
            temporary.write_bytes(data)

    @classmethod
    def read(cls, path: Path) -> "Layer":
        safetensors = import_extra("safetensors")
        if path.is_dir():
            raise FileError(f"cannot read {path} as a safetensors file: it is a folder")
        try:
            with safetensors.safe_open(path, "pt") as file:
                header, names = file.metadata(), file.keys()
                version = check_format(path, header, _FORMAT, _VERSION)
                tensors = {name: file.get_tensor(name) for name in names}
        except (OSError, safetensors.SafetensorError) as error:
            raise FileError(f"cannot read {path} as a safetensors file: {error}") from error
        try:
            weights, activation = _read_version_1(tensors) if version == 1 else _read_version_2(header, tensors)
            x, ids, factors = _take(tensors, BATCH)
            layer = cls(header.get("name", path.stem), weights, x, ids, factors, activation)
            activation.check_serves("its layer", weights.gated)
            check_routes(layer.x, layer.topk_ids, layer.topk_weights, None)
            check_experts("weights", weights, layer.x)
            if not len(layer.x) or layer.topk_ids.min() < 0 or layer.topk_ids.max() >= weights.num_experts:
                raise ValueError(f"expected at least one token, and expert ids from 0 to {weights.num_experts - 1}")
            for name, tensor in tensors.items():  # Such a value would be reported as a wrong result of ours.
                if tensor.is_floating_point() and not tensor.float().isfinite().all():
                    raise ValueError(f"{name} holds NaN or infinity")
        except (TypeError, ValueError) as error:
            raise FileError(f"{path} is damaged: {error}") from error
        return layer

    def cases(self, quick: bool) -> list[Case]:
        total, weights = len(self.x), self.weights
        sizes = (weights.hidden_size, weights.intermediate_size, weights.num_experts, self.topk_ids.shape[1])
        counts = sorted({min(count, total) for count in ((1, 16) if quick else (1, 16, 64, 256, total))})
        options: dict[str, Any] = {flag: getattr(weights._layout, flag) for flag in _FLAGS}
        name, limit = self.activation
        default = limit == Activation.of(name, None).limit
        options |= {"format": weights._format.key, "activation": name, "swiglu_limit": None if default else limit}
        return [
            _LayerCase(f"{self.name}, {in_words(count)}", count, *sizes, self.x.dtype, **options, layer=self)
            for count in counts
        ]


def _take(tensors: Mapping[str, Tensor], names: Sequence[str]) -> list[Tensor]:
    for name in names:
        if name not in tensors:
            raise ValueError(f"it has no tensor {name}")
    return [tensors[name] for name in names]


def _read_version_1(tensors: Mapping[str, Tensor]) -> tuple[ExpertWeights, Activation]:
    w13, w2 = _take(tensors, ("w13", "w2"))
    return ExpertWeights(w13, w2, tensors.get("w13_scale"), tensors.get("w2_scale")), Activation()


def _read_version_2(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> tuple[ExpertWeights, Activation]:
    for key in ("weight_format", *_FLAGS, "activation", "swiglu_limit"):
        if key not in header:
            raise ValueError(f'it has no "{key}"')
        if key in _FLAGS and header[key] not in ("true", "false"):
            raise ValueError(f'its "{key}" is {header[key]!r}; expected "true" or "false"')
    layout = Layout(_read_format(header["weight_format"]), *(header[flag] == "true" for flag in _FLAGS))
    if spare := sorted(set(tensors) - {*layout.bank_names(), *BATCH}):
        raise ValueError(f"it has a tensor {spare[0]}, which its header does not call for")
    weights = ExpertWeights._of(layout, _take(tensors, layout.bank_names()))
    weights._check_scales()
    return weights, Activation.of(header["activation"], float(header["swiglu_limit"]))


def _read_format(key: str) -> WeightFormat:
    if key.partition(" ")[0] not in FORMATS:
        raise ValueError(f'its "weight_format" is {key!r}; expected one of {", ".join(FORMATS)}')
    format = format_with_key(key)
    return type(format).of((format.block_n, format.block_k)) if isinstance(format, Fp8Block) else format


@dataclass(frozen=True)
class _LayerCase(MoeCase):
    layer: Layer = field(kw_only=True)

    def weights(self, device: torch.device) -> ExpertWeights:
        return copy_of(self.layer.weights, device)

    def batch(self, random: Random) -> Arguments:
        rows = random.permutation(len(self.layer.x))[: self.tokens]
        return {name: getattr(self.layer, name)[rows].to(random.device) for name in BATCH}
