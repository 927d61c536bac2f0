"""The experts of a layer that we serve: vLLM's parameters, run by our kernels."""

from typing import Any

import torch
from torch import Tensor

from tilestep.formats.base import Matrix
from tilestep.integrations.common.experts import Experts
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.moe.dispatch import Dispatch
from tilestep.integrations.vllm.moe.repack import repacked
from tilestep.integrations.vllm.moe.schemes import Storage
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.layout import PROJECTIONS, Layout

LAYERS = "moe_layers"


class VllmExperts:
    """Finds a layer's tensors at each call, since offloading and reloading bring new ones."""

    def __init__(self, config: Any, storage: Storage, experts: Experts) -> None:
        self._storage, self.experts = storage, experts
        self.repacks = any(storage.parts.values())
        self.dispatch: Dispatch | None = None
        self._ep_group = symbols.EP_GROUP.get() if config.dp_size > 1 or config.is_sequence_parallel else None
        interleaved = config.activation.value == "swigluoai"
        self._describe(Layout(storage.format, config.is_act_and_mul, interleaved, config.has_bias))

    def _describe(self, layout: Layout) -> None:
        parts = [*self._storage.parts, *["bias"] * layout.biased]
        self.layout, self._names = layout, [f"{projection}_{part}" for part in parts for projection in PROJECTIONS]

    def take_loaded_weights(self, layer: Any) -> None:
        """Bring the parameters into our format. vLLM calls this after each load, with them in the checkpoint's."""
        config = layer.moe_config
        # A GPTQ checkpoint may bring biases that its model does not declare.
        if layer._loaded_expert_biases and hasattr(layer, "w13_bias"):
            self._describe(self.layout._replace(biased=True))
        rows = config.intermediate_size_per_partition * (2 if self.layout.gated else 1)
        for projection, matrix in zip(PROJECTIONS, self.layout.matrices(rows, config.hidden_dim), strict=True):
            self._repack(layer, projection, matrix)
        weights = self.weights(layer)
        weights._check()
        weights._check_scales()

    def _repack(self, layer: Any, projection: str, matrix: Matrix) -> None:
        for part, convert in self._storage.parts.items():
            if convert is not None:
                name = f"{projection}_{part}"
                symbols.REPLACE_PARAMETER.get()(layer, name, repacked(getattr(layer, name).data, matrix, convert))

    def weights(self, layer: Any) -> ExpertWeights:
        return ExpertWeights._unchecked(self.layout, [getattr(layer, name) for name in self._names])

    def run(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        x, topk_weights = _weighted(layer, x, topk_weights)
        if self.dispatch is not None:
            return self.dispatch.run(self.weights(layer), x, topk_ids, topk_weights)
        if self._ep_group is None:
            return self._run_here(layer, x, topk_weights, topk_ids)
        # As vLLM's kernels do, we gather the ranks' tokens after each has routed its own. If the runner gathered them
        # first, its router would count the first rank's tokens for EPLB on every rank, and would not know the padding.
        group, is_split = self._ep_group(), layer.moe_config.is_sequence_parallel
        return group.combine(self._run_here(layer, *group.dispatch(x, topk_weights, topk_ids, is_split)), is_split)

    def run_alone(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **options: Any) -> Tensor:
        """This rank's experts on this rank's tokens, with no exchange."""
        return self._run_here(layer, *_weighted(layer, x, topk_weights), topk_ids, **options)

    def _run_here(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **options: Any) -> Tensor:
        weights = self.weights(layer)
        return self.experts.run(x, topk_ids, topk_weights, weights=weights, expert_map=layer.expert_map, **options)


def _weighted(layer: Any, x: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor]:
    if layer.apply_router_weight_on_input:
        return x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
    return x, topk_weights
