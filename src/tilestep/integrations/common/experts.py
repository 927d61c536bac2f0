"""Serving a layer's routed experts, alone or as a whole MoE block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.layers import ExpertsLayer
from tilestep.integrations.common.policy import Policy
from tilestep.integrations.common.rehearsal import is_rehearsing
from tilestep.moe.api import fused_moe
from tilestep.moe.block.api import moe_block
from tilestep.moe.warmup import plan_size_classes


class Experts:
    """Runs one layer's experts. Building it raises Unsupported if the policy leaves them to the engine.

    Each call brings the weights, since offloading and reloading replace an engine's tensors. The first call, which is
    an engine's profiling run, plans every batch size and so spares the first requests.
    """

    def __init__(self, layer: ExpertsLayer, policy: Policy) -> None:
        policy.require(layer)
        self.options: dict[str, Any] = {
            "activation": layer.activation,
            "swiglu_limit": layer.swiglu_limit,
            "backend": policy.backend,
            "static_weights": True,
        }
        self._max_tokens = layer.max_tokens
        self._planned: set[object] = set()

    def run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, **weights: Any) -> Tensor:
        """`fused_moe`, where `weights` are its keywords that do not follow the batch."""
        return self._run(fused_moe, weights, x=x, topk_ids=topk_ids, topk_weights=topk_weights)

    def run_block(self, x: Tensor, padding_mask: Tensor | None = None, **weights: Any) -> Tensor:
        """`moe_block`, where `weights` are its keywords that do not follow the batch, `router` among them."""
        return self._run(moe_block, weights, x=x, padding_mask=padding_mask)

    def _run(self, operator: Callable[..., Tensor], weights: dict[str, Any], **batch: Tensor | None) -> Tensor:
        if not torch.compiler.is_compiling() and operator not in self._planned and not is_rehearsing():
            plan_size_classes(partial(operator, **weights, **self.options), self._max_tokens, **batch, out=batch["x"])
            self._planned.add(operator)
        return operator(**batch, **{**self.options, **weights})
