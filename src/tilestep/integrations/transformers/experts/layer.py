"""Running an experts module through `fused_moe`, or through `ExpertParallelMoE`."""

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.tally import Tally
from tilestep.integrations.transformers.experts.layout import ServedExperts
from tilestep.integrations.transformers.experts.saving import refuse_stock_save
from tilestep.integrations.transformers.experts.sharding import ExpertSplit
from tilestep.integrations.transformers.experts.state_dicts import below, label_of, refusal
from tilestep.integrations.transformers.experts.storage import OwnBuffers, StockParameters
from tilestep.integrations.transformers.gradients import without_backward
from tilestep.integrations.transformers.swap import restore_methods, swap_methods
from tilestep.moe.api import fused_moe
from tilestep.moe.arguments import activation_dtype
from tilestep.moe.parallel.layer import ExpertParallelMoE
from tilestep.moe.parallel.selector import CommMethod
from tilestep.moe.weights import ExpertWeights


@dataclass
class PatchedExperts:
    """The state of one patched module. The module holds it as `tilestep`, and goes on owning the tensors."""

    tally: Tally
    backend: str | None
    stock: ServedExperts
    split: ExpertSplit | None
    methods: Counter[CommMethod] = field(default_factory=Counter)
    own: OwnBuffers | None = None
    # The module's tensors when they were last wrapped, and what was built on them.
    _tensors: list[Tensor] = field(default_factory=list)
    _addresses: list[int] = field(default_factory=list)
    _weights: ExpertWeights | None = None
    _layer: ExpertParallelMoE | None = None

    def install(self, module: Any, own: ExpertWeights | None) -> None:
        """`own`, if given, takes the place of the module's parameters. This allocates nothing."""
        if own is not None:
            self.own = OwnBuffers.install(module, own, label_of(own, self.split))
        module.tilestep = self
        state_methods = {"_load_from_state_dict": _load_from_state_dict, "_save_to_state_dict": _save_to_state_dict}
        swap_methods(module, forward=_forward, _apply=_apply, **state_methods)

    @property
    def _storage(self) -> StockParameters | OwnBuffers:
        return self.stock.parameters if self.own is None else self.own

    def weights(self, module: Any) -> ExpertWeights:
        """The module's tensors as they are now."""
        if torch.compiler.is_compiling():
            return self._storage.wrap([getattr(module, name) for name in self._storage.names])
        self.follow(module)
        if self._weights is None or self._storage.converts(self._tensors):
            self._weights = self._storage.wrap(self._tensors)
        return self._weights

    def follow(self, module: Any) -> None:
        """Drop whatever was built on tensors that the module no longer has."""
        tensors = [getattr(module, name) for name in self._storage.names]
        # A move or a cast gives the same parameter new data, which a transposed view of it would not see.
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._addresses or not all(map(operator.is_, tensors, self._tensors)):
            self._tensors, self._addresses, self._weights, self._layer = tensors, addresses, None, None

    def run(self, weights: ExpertWeights, x: Tensor, ids: Tensor, factors: Tensor) -> Tensor:
        self.tally.serve("moe")
        if self.split is None:
            name, limit = self.stock.activation
            return fused_moe(x, weights, ids, factors, activation=name, swiglu_limit=limit, backend=self.backend)
        if self._layer is None:  # Only a call tells the top-k, and the device that the model has ended up on.
            self._layer = self.split.layer(weights, ids.shape[1], self.stock.activation, self.backend)
        out, _ = self._layer(x, ids, factors)
        if self._layer.last_choice is not None:
            self.methods[self._layer.last_choice.method] += 1
        return out


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    weights: Any = self.tilestep.weights(self)
    # Under autocast, or with a float32 residual stream, the input need not have the weights' dtype.
    x = hidden_states.to(activation_dtype(weights) or hidden_states.dtype)
    out = self.tilestep.run(weights, x, top_k_index, top_k_weights).to(hidden_states.dtype)
    return without_backward(out, hidden_states, top_k_weights, weights.w13, weights.w2, *self._parameters.values())


def _apply(self: Any, *arguments: Any, **options: Any) -> Any:
    """When the model moves, let go of the old tensors at once."""
    self._tilestep_stock._apply(self, *arguments, **options)
    self.tilestep.follow(self)
    return self


def _load_from_state_dict(self: Any, state: Mapping[str, Tensor], prefix: str, *arguments: Any) -> None:
    """torch would copy another format's bits, and with `strict=False` pass over float experts or an adapter's."""
    if reason := refusal(self, below(state, prefix), prefix):
        errors = arguments[-1]  # torch raises these when it has been through the whole model.
        errors.append(reason)
        return
    if (own := self.tilestep.own) is not None:  # A state dict need not have a label.
        state = {prefix + own.label: self.get_buffer(own.label), **state}
    self._tilestep_stock._load_from_state_dict(self, state, prefix, *arguments)


def _save_to_state_dict(self: Any, *arguments: Any) -> None:
    if self.tilestep.own is not None:
        refuse_stock_save()
    self._tilestep_stock._save_to_state_dict(self, *arguments)


def remove_experts(module: Any) -> None:
    restore_methods(module)
    del module.tilestep
