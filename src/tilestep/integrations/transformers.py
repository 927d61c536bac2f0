"""Running a transformers model's experts through `fused_moe`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tilestep.moe.ops import fused_moe
from tilestep.moe.weights import ExpertWeights

_SILU = ("SiLU", "SiLUActivation")


class FusedExperts(nn.Module):
    """Takes the place of an experts module."""

    def __init__(self, weights: ExpertWeights, calls: Counter[str], backend: str | None) -> None:
        super().__init__()
        self.calls, self.backend = calls, backend
        self.register_buffer("w13", weights.w13)  # type: ignore[arg-type]
        self.register_buffer("w2", weights.w2)  # type: ignore[arg-type]
        for name in ("w13_scale", "w2_scale"):
            # As integers, so that casting the model to another float type leaves them in fp32.
            scale = getattr(weights, name)
            self.register_buffer(f"{name}_bits", None if scale is None else scale.view(torch.int32))
        self.weights = weights

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """Follow the buffers when the model moves."""
        super()._apply(*arguments, **options)
        w13, w2, *bits = self._buffers.values()
        scales = [None if scale is None else scale.view(torch.float32) for scale in bits]
        self.weights = ExpertWeights(w13, w2, *scales)  # type: ignore[arg-type]
        return self

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.calls["moe"] += 1
        return fused_moe(hidden_states, self.weights, top_k_index, top_k_weights, backend=self.backend)


@dataclass
class Patch:
    """What was done to a model."""

    calls: Counter[str] = field(default_factory=Counter)
    replaced: dict[str, FusedExperts] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)  # Layer name, and why.


def experts_layers(model: nn.Module) -> dict[str, str | None]:
    """The names of a model's experts modules, each with the reason that we cannot serve it, or None."""
    return {name: _objection(module) for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def _objection(experts: Any) -> str | None:
    objections = {
        "it has no gate": not experts.has_gate,
        "it has biases": experts.has_bias,
        "its weights are transposed": experts.is_transposed,
        "its gate and up rows are interleaved": not experts.is_concatenated,
        "it normalises each expert's output": getattr(experts, "has_post_expert_norm", False),
        "it has a gating function of its own": experts._apply_gate.__name__ != "_default_apply_gate",
        "its activation is not SiLU": not _is_silu(getattr(experts, "act_fn", None)),
        "its weights are not plain floats in memory": not all(
            _is_plain(getattr(experts, name, None)) for name in ("gate_up_proj", "down_proj")
        ),
    }
    return next((reason for reason, holds in objections.items() if holds), None)


def _is_silu(activation: object) -> bool:
    return activation is nn.functional.silu or type(activation).__name__ in _SILU


def _is_plain(weight: Any) -> bool:
    floats = (torch.float32, torch.float16, torch.bfloat16)
    return type(weight) is nn.Parameter and weight.dtype in floats and not weight.is_meta


def quantize_experts(model: nn.Module, *, backend: str | None = None) -> Patch:
    """Replace the model's experts with W8A8 ones, a layer at a time, freeing the float weights."""
    patch = Patch()
    for name, objection in experts_layers(model).items():
        if objection:
            patch.declined[name] = objection
            continue
        experts: Any = model.get_submodule(name)
        weights = ExpertWeights.quantize(experts.gate_up_proj, experts.down_proj)
        patch.replaced[name] = FusedExperts(weights, patch.calls, backend)
        model.set_submodule(name, patch.replaced[name])
    return patch
