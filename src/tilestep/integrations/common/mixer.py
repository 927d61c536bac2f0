"""Serving a gated delta rule layer: everything between its input projections and its output projection."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._runtime.operator import planning
from tilestep.integrations.common.layers import MixerLayer
from tilestep.integrations.common.policy import Policy
from tilestep.recurrent.gated_delta.api import gated_delta_fn, gated_delta_update
from tilestep.recurrent.gated_delta.warmup import Form, plan_forms
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


class Step(NamedTuple):
    """The keywords that say which sequences each operator takes. A step that has both gives each `token_indices`."""

    update: Mapping[str, Any] | None = None  # For `gated_delta_update`, which decodes or verifies.
    prefill: Mapping[str, Any] | None = None  # For `gated_delta_fn`.


class Mixer:
    """Runs one layer's steps. Building it raises Unsupported if the policy leaves the layer to the engine.

    Each call brings the pools, since an engine frees the ones that it profiles with.
    """

    def __init__(self, layer: MixerLayer, policy: Policy, null_block_id: int | None = None) -> None:
        policy.require(layer)
        self.heads = layer.heads.checked()
        self._backend, self._null_block_id = policy.backend, null_block_id

    def bind(
        self, weights: GatedDeltaWeights, conv_states: Tensor, states: Tensor, dtype: torch.dtype, drafts: int
    ) -> None:
        """Take the loaded weights, and compile every kind of step for pools with these strides."""
        self._weights = weights
        forms = [Form(is_update=False, packed=True), Form(is_update=True, packed=False)]
        if drafts:
            verify = Form(is_update=True, packed=True, speculative=True)
            forms += [verify, forms[0]._replace(rows=torch.int64), verify._replace(rows=torch.int64)]
        plan_forms(forms, weights, conv_states, states, dtype, self._backend, static_weights=True)

    def run(self, step: Step, **tensors: Any) -> Tensor:
        """`tensors` are qkvz, ba, conv_states, states and out. If this raises Unsupported, nothing was written."""
        common: Any = {"weights": self._weights, "null_block_id": self._null_block_id, "backend": self._backend}
        if step.update and step.prefill:  # Once the update has written, it is too late to refuse the prefill.
            with planning():
                gated_delta_fn(**tensors, **step.prefill, **common, static_weights=True)
        if step.update:
            gated_delta_update(**tensors, **step.update, **common)
        if step.prefill:
            gated_delta_fn(**tensors, **step.prefill, **common, static_weights=True)
        return tensors["out"]
