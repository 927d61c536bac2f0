"""One real MoE layer in a safetensors file: its int8 experts, with the inputs and routes that it saw."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilestep._core.extras import import_extra
from tilestep._core.files import FileError, check_format, replacing
from tilestep.harness.cases import Arguments, Case, Random
from tilestep.harness.families.moe.cases import BATCH, MoeCase, copy_of, in_words
from tilestep.moe.arguments import check_experts, check_routes
from tilestep.moe.weights import ExpertWeights

_FORMAT, _VERSION = "tilestep-layer", 1
_BANKS = ("w13", "w2", "w13_scale", "w2_scale")


@dataclass(frozen=True)
class Layer:
    name: str
    weights: ExpertWeights
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor

    def write(self, path: Path) -> None:
        safetensors = import_extra("safetensors.torch")
        found = {name: getattr(self.weights if name in _BANKS else self, name) for name in (*_BANKS, *BATCH)}
        tensors = {name: tensor.cpu().contiguous() for name, tensor in found.items() if tensor is not None}
        data = safetensors.save(tensors, {"format": _FORMAT, "version": str(_VERSION), "name": self.name})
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
                check_format(path, header, _FORMAT, _VERSION)
                tensors = {name: file.get_tensor(name) for name in names}
        except (OSError, safetensors.SafetensorError) as error:
            raise FileError(f"cannot read {path} as a safetensors file: {error}") from error
        given: dict[str, Any] = {name: tensors.get(name) for name in (*_BANKS, *BATCH)}
        try:
            for name, tensor in given.items():
                if tensor is None and not name.endswith("_scale"):
                    raise ValueError(f"it has no tensor {name}")
            weights = ExpertWeights(*(given[name] for name in _BANKS))
            layer = cls(header.get("name", path.stem), weights, *(given[name] for name in BATCH))
            check_routes(layer.x, layer.topk_ids, layer.topk_weights, None)
            check_experts("weights", weights, layer.x)
            if not len(layer.x) or layer.topk_ids.min() < 0 or layer.topk_ids.max() >= weights.num_experts:
                raise ValueError(f"expected at least one token, and expert ids from 0 to {weights.num_experts - 1}")
            for name, tensor in given.items():  # Such a value would be reported as a wrong result of ours.
                if tensor is not None and tensor.is_floating_point() and not tensor.isfinite().all():
                    raise ValueError(f"{name} holds NaN or infinity")
        except (TypeError, ValueError) as error:
            raise FileError(f"{path} is damaged: {error}") from error
        return layer

    def cases(self, quick: bool) -> list[Case]:
        total, weights = len(self.x), self.weights
        sizes = (weights.hidden_size, weights.intermediate_size, weights.num_experts, self.topk_ids.shape[1])
        counts = sorted({min(count, total) for count in ((1, 16) if quick else (1, 16, 64, 256, total))})
        return [
            _LayerCase(f"{self.name}, {in_words(count)}", count, *sizes, self.x.dtype, weights.format, layer=self)
            for count in counts
        ]


@dataclass(frozen=True)
class _LayerCase(MoeCase):
    layer: Layer = field(kw_only=True)

    def weights(self, device: torch.device) -> ExpertWeights:
        return copy_of(self.layer.weights, device)

    def batch(self, random: Random) -> Arguments:
        rows = random.permutation(len(self.layer.x))[: self.tokens]
        return {name: getattr(self.layer, name)[rows].to(random.device) for name in BATCH}
