"""Serving the routed experts of a `FusedMoE`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.experts import Experts
from tilestep.integrations.common.layers import ExpertsLayer
from tilestep.integrations.common.modules import experts_of, tensors_of
from tilestep.integrations.common.trials import experts_trials
from tilestep.integrations.sglang import obstacles, packed, symbols
from tilestep.integrations.sglang.formats import method_of, plain_format
from tilestep.integrations.sglang.scope import TOLERANCE, Scope, tally
from tilestep.moe.weights import ExpertWeights

_ROOTS = ("model.language_model", "language_model.model", "model")  # A checkpoint's rules may use any of these.
_NO_UPDATES = "tilestep holds the 4-bit experts in its own layout; to update weights, take moe out of TILESTEP_SGLANG"


class Routed:
    """Building it raises Unsupported, with the layer unchanged, if that stays with SGLang."""

    def __init__(self, layer: Any, scope: Scope, is_packed: bool = False) -> None:
        if reason := scope.obstacle("moe", *[obstacles.PACKED] * is_packed):
            raise Unsupported(reason)
        if getattr(layer.runner_backend, "value", None) != ("marlin" if is_packed else "triton"):
            raise Unsupported(obstacles.OWN_LAYOUT.format("the experts"))
        if is_packed:
            format = packed.read(layer, 1)._format
        else:
            format = plain_format(layer, "w13_weight", symbols.PLAIN_EXPERTS, "the experts")
        config, roots = getattr(scope.config, "quantization_config", None), ["mtp"] if layer.is_draft else _ROOTS
        described = ExpertsLayer(
            format=format, dtype=layer.params_dtype, hidden_size=layer.hidden_size, top_k=layer.top_k,
            intermediate_size=layer.intermediate_size_per_partition, num_experts=layer.num_experts,
            num_local_experts=layer.num_experts, max_tokens=scope.flags.max_prefill_tokens, quantization_config=config,
            prefixes=tuple(f"{root}.layers.{layer.layer_id}.mlp.experts" for root in roots),
        )  # fmt: skip
        self.layer, self.experts, self._format = layer, Experts(described, scope.policy()), format
        self.kind = type(method_of(layer)).__name__, format.key
        self._copy = packed.read(layer, layer.num_experts) if is_packed else None
        self.weights()._check()

    def weights(self) -> ExpertWeights:
        if self._copy is not None:
            return self._copy
        return experts_of(self._format, *(tensors_of(self.layer, f"{w}_weight", self._format) for w in ("w13", "w2")))

    def take_over(self, scope: Scope) -> None:
        """Replace the layer's forward, if ours passes the self-check."""
        layer, routes = self.layer, symbols.ROUTES.get()
        like = torch.empty(0, layer.hidden_size, dtype=layer.params_dtype, device=self.weights().device)
        ours, theirs = (lambda x, *made, run=run: run(x, routes(*made)) for run in (self.forward, layer.forward))
        trials = partial(experts_trials, like, layer.num_experts, layer.top_k, ours, theirs)
        scope.check.require("the experts", self.kind, trials, TOLERANCE)
        layer.forward = self.forward

    def forward(self, hidden_states: Tensor, topk_output: Any) -> Tensor:
        """Whatever dtypes the router gives, we run the kernels that the self-check has compiled and passed."""
        tally.serve("fused_moe")
        ids, weights = topk_output.topk_ids.int(), topk_output.topk_weights.float()
        return self.experts.run(hidden_states, ids, weights, weights=self.weights())


def watch_loading(decoder: Any, scope: Scope) -> None:
    """4-bit experts are ours or Marlin's from the moment that they are loaded, since only one copy is kept."""
    layer = getattr(decoder.mlp, "experts", None) if symbols.is_decoder(decoder) else None
    if layer is not None and any(kind.is_class_of(method_of(layer)) for kind in packed.KINDS):
        layer.quant_method.process_weights_after_loading = partial(_take_packed, scope)


def _take_packed(scope: Scope, layer: Any) -> None:
    """Leave the `Routed`, or the reason why there is none, in `layer._tilestep`."""
    method, is_first = layer.quant_method, False
    del method.process_weights_after_loading
    try:
        routed = Routed(layer, scope, is_packed=True)
        if is_first := routed.kind not in scope.checked:  # The self-check needs Marlin's layout of this one too.
            scope.checked.add(routed.kind)
            method.process_weights_after_loading(layer)
        routed.take_over(scope)
    except Unsupported as reason:
        layer._tilestep = str(reason)
        if not is_first:
            method.process_weights_after_loading(layer)
    else:
        for parameter in layer.parameters():
            parameter.data = parameter.new_empty(0)
        layer._tilestep, layer._derived_weight_cache_error = routed, _NO_UPDATES
        method.process_weights_after_loading = lambda layer: None
