"""Running an experts module through `fused_moe`, or through `ExpertParallelMoE`."""

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.tally import Tally
from tilestep.integrations.transformers.gradients import without_backward
from tilestep.integrations.transformers.layout import PROJECTIONS
from tilestep.integrations.transformers.sharding import Sharding
from tilestep.integrations.transformers.swap import restore_methods, swap_methods
from tilestep.moe.api import fused_moe
from tilestep.moe.arguments import activation_dtype
from tilestep.moe.parallel.layer import ExpertParallelMoE
from tilestep.moe.parallel.selector import CommMethod
from tilestep.moe.weights import ExpertWeights

# The scales are held as integers, so that casting the model to another float type leaves them in fp32.
_BUFFERS = ("w13", "w2", "w13_scale_bits", "w2_scale_bits")


@dataclass
class PatchedExperts:
    """The state of one patched module. The module holds it as `tilestep`, and goes on owning the tensors."""

    tally: Tally
    backend: str | None
    limit: float | None
    sharding: Sharding | None
    methods: Counter[CommMethod] = field(default_factory=Counter)
    _names: tuple[str, ...] = PROJECTIONS
    # The module's tensors when they were last wrapped, and what was built on them.
    _tensors: list[Tensor] = field(default_factory=list)
    _weights: ExpertWeights | None = None
    _layer: ExpertParallelMoE | None = None

    def install(self, module: Any, own: ExpertWeights | None) -> None:
        """`own`, if given, takes the place of the module's parameters. This allocates nothing."""
        if own is not None:
            scales: list[Any] = [own.w13_scale, own.w2_scale] if own.quantized else []
            banks = [own.w13, own.w2, *(scale.view(torch.int32) for scale in scales)]
            self._names = _BUFFERS[: len(banks)]
            for name in PROJECTIONS:
                delattr(module, name)
            for name, bank in zip(self._names, banks, strict=True):
                module.register_buffer(name, bank)
        module.tilestep = self
        swap_methods(module, forward=_forward, _apply=_apply)

    def weights(self, module: Any) -> ExpertWeights:
        """The module's tensors as they are now."""
        if torch.compiler.is_compiling():
            return _wrap(*(getattr(module, name) for name in self._names))
        self.follow(module)
        if self._weights is None:
            self._weights = _wrap(*self._tensors)
        return self._weights

    def follow(self, module: Any) -> None:
        """Drop whatever was built on tensors that the module no longer has."""
        tensors = [getattr(module, name) for name in self._names]
        if not self._tensors or not all(map(operator.is_, tensors, self._tensors)):
            self._tensors, self._weights, self._layer = tensors, None, None

    def run(self, weights: ExpertWeights, x: Tensor, ids: Tensor, factors: Tensor) -> Tensor:
        self.tally.serve("moe")
        if self.sharding is None:
            return fused_moe(x, weights, ids, factors, swiglu_limit=self.limit, backend=self.backend)
        if self._layer is None:  # Only a call tells the top-k, and the device that the model has ended up on.
            self._layer = self.sharding.layer(weights, ids.shape[1], self.limit, self.backend)
        out, _ = self._layer(x, ids, factors)
        if self._layer.last_choice is not None:
            self.methods[self._layer.last_choice.method] += 1
        return out


def _wrap(w13: Tensor, w2: Tensor, *scale_bits: Tensor) -> ExpertWeights:
    return ExpertWeights(w13, w2, *(bits.view(torch.float32) for bits in scale_bits))


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    weights: Any = self.tilestep.weights(self)
    # Under autocast, or with a float32 residual stream, the input need not have the weights' dtype.
    x = hidden_states.to(activation_dtype(weights) or hidden_states.dtype)
    out = self.tilestep.run(weights, x, top_k_index, top_k_weights).to(hidden_states.dtype)
    return without_backward(out, hidden_states, top_k_weights, weights.w13, weights.w2)


def _apply(self: Any, *arguments: Any, **options: Any) -> Any:
    """When the model moves, let go of the old tensors at once."""
    self._tilestep_stock._apply(self, *arguments, **options)
    self.tilestep.follow(self)
    return self


def remove_experts(module: Any) -> None:
    restore_methods(module)
    del module.tilestep
