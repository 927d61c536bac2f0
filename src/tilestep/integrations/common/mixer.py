"""Serving a gated delta rule layer: everything between its input projections and its output projection."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._runtime.operator import planning
from tilestep.integrations.common.layers import MixerLayer
from tilestep.integrations.common.policy import Policy
from tilestep.integrations.common.rehearsal import is_rehearsing
from tilestep.recurrent.gated_delta.api import gated_delta_fn, gated_delta_update
from tilestep.recurrent.gated_delta.ring.api import gated_delta_ring_update
from tilestep.recurrent.gated_delta.ring.state_ring import StateRing
from tilestep.recurrent.gated_delta.warmup import Form, plan_forms
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


class Step(NamedTuple):
    """The keywords that say which sequences each operator takes.

    A step with two operators gives each its rows: as `token_indices`, or as slices for qkvz, ba and out.
    """

    update: Mapping[str, Any] | None = None  # For `gated_delta_update`, which decodes or verifies.
    prefill: Mapping[str, Any] | None = None  # For `gated_delta_fn`.
    ring_update: Mapping[str, Any] | None = None  # For `gated_delta_ring_update`, with its ring.
    # The engine's own work, which is done only if we serve the step. Nothing else in a forward pass may write indices.
    begin: Callable[[], object] | None = None


class Mixer:
    """Runs one layer's steps. Building it raises Unsupported if the policy leaves the layer to the engine.

    Each call brings the pools, since an engine frees the ones that it profiles with.
    """

    def __init__(self, layer: MixerLayer, policy: Policy, null_block_id: int | None = None) -> None:
        policy.require(layer)
        self.heads = layer.heads.checked()
        self._backend, self._null_block_id = policy.backend, null_block_id

    def bind(
        self,
        weights: GatedDeltaWeights,
        conv_states: Tensor,
        states: Tensor,
        dtype: torch.dtype,
        drafts: int,
        ring: StateRing | None = None,
    ) -> None:
        """Take the loaded weights, and compile every kind of step for pools with these strides."""
        self._weights = weights
        if is_rehearsing():
            return
        prefill, tokens = Form(is_update=False, packed=True), 0 if ring is None else 1 + drafts
        decode = Form(is_update=True, packed=False, ring_tokens=0 if drafts else tokens)
        forms = [prefill, decode, decode._replace(settled=True)]
        if drafts:
            verify = Form(is_update=True, packed=True, speculative=True, ring_tokens=tokens, settled=True)
            forms += [verify, prefill._replace(rows=torch.int64), verify._replace(rows=torch.int64)]
        plan_forms(forms, weights, conv_states, states, dtype, self._backend, static_weights=True, ring=ring)

    def run(self, step: Step, **tensors: Any) -> Tensor:
        """`tensors` are qkvz, ba, conv_states, states and out. If this raises Unsupported, nothing was written."""
        common = {**tensors, "weights": self._weights, "null_block_id": self._null_block_id, "backend": self._backend}
        operators: Any = (
            (gated_delta_update, step.update),
            (partial(gated_delta_ring_update, settled=not step.begin), step.ring_update),
            (partial(gated_delta_fn, static_weights=True), step.prefill),
        )
        calls = [partial(operator, **{**common, **own}) for operator, own in operators if own]
        if later := calls if step.begin else calls[1:]:
            with planning():  # Once anything is written, it is too late to refuse these.
                for call in later:
                    call()
        if step.begin:
            step.begin()
        for call in calls:
            call()
        return tensors["out"]
