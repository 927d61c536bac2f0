"""A delta-rule layer of vLLM's as a `Mixer`: its weights, its pools, and its counts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.contest import Limit
from tilestep.integrations.common.mixer import Mixer
from tilestep.integrations.vllm import describe, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.gdn import steps
from tilestep.integrations.vllm.settings import Settings
from tilestep.recurrent.gated_delta.arguments import CHECKPOINT_ALIGNMENT
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights

LAYERS = "gdn_layers"
STEPS = PREFILL, DECODE, MIXED, SPECULATIVE = ("gdn_prefill", "gdn_decode", "gdn_mixed", "gdn_speculative")
CHECKPOINTS = "gdn_checkpoints"  # The steps in which we also stored states for the prefix cache.
_NULL_LINE = 0
_CHANGED_FIELDS = ("enable_fused_gdn_spec_decode", "_forward_method", "_checkpoint_alignment")


class VllmMixer:
    """Building it raises Unsupported, with the layer unchanged, if that stays with vLLM."""

    def __init__(self, layer: Any, settings: Settings) -> None:
        policy = describe.policy("gdn", settings, layer.A_log.device)
        described = describe.mixer(layer)
        self._mixer = Mixer(described, policy, _NULL_LINE)
        self.heads, self.stock_fields = self._mixer.heads, {name: getattr(layer, name) for name in _CHANGED_FIELDS}
        # vLLM's CPU code stores a state transposed, so there a layer can never hand a step back.
        self._on_cpu = policy.card.platform == "cpu"
        self._context, self._dim_first = symbols.FORWARD_CONTEXT.get(), symbols.CONV_DIM_FIRST.get()()
        self.limit: Limit = partial(policy.prompt_loss, described)
        self._whole_ba = layer.disable_tp_for_ba_proj and layer.tp_size > 1
        if self._on_cpu:
            layer.conv1d._cpu_skip_gemm_dispatch = True  # vLLM would otherwise pack the weight.
            if layer.cache_config.enable_prefix_caching:
                layer._checkpoint_alignment = CHECKPOINT_ALIGNMENT

    def warm_up(self, layer: Any) -> None:
        """Call this when the weights are loaded and the layer has its pools."""
        tensors = layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, layer.norm.weight, layer.conv1d.bias
        weights = GatedDeltaWeights._unchecked(*tensors, self.heads)
        try:
            ring = steps.ring_of(layer)
            self._mixer.bind(weights, **self._pools(layer), dtype=torch.bfloat16, drafts=layer.num_spec, ring=ring)
        except Unsupported:
            if self._on_cpu:  # On a GPU, each step meets the same refusal, and hands itself back with it.
                raise

    def metadata(self, layer: Any) -> Any:
        """The step's metadata, or None in the profiling run."""
        by_layer = self._context().attn_metadata
        return by_layer.get(layer.prefix) if isinstance(by_layer, dict) else None

    def run(self, layer: Any, qkvz: Tensor, ba: Tensor, out: Tensor) -> bool:
        """False if vLLM must run this step. Its profiling run also reserves the memory that a hand-back needs."""
        if (batch := self.metadata(layer)) is None:
            out.zero_()
            return self._on_cpu
        kind, out = _kind_of(batch), out.flatten(1)
        if tally.is_limited(kind, self.limit, batch.num_actual_tokens, batch.num_prefills > 0):
            return False
        if self._whole_ba:
            ba = torch.cat(layer.split_ba(ba), 1)
        step = steps.step_of(layer, batch, {"qkvz": qkvz, "ba": ba, "out": out})

        def ours() -> Tensor:
            return self._mixer.run(step, qkvz=qkvz, ba=ba, out=out, **self._pools(layer))

        if self._on_cpu:
            ours()
            tally.serve(kind)
        elif tally.attempt(kind, ours) is None:
            return False
        if batch.checkpoint is not None:
            tally.serve(CHECKPOINTS)
        return True

    def _pools(self, layer: Any) -> dict[str, Tensor]:
        conv_states, states = layer.kv_cache[:2]
        return {"conv_states": conv_states if self._dim_first else conv_states.transpose(1, 2), "states": states}


def run_vllms_core(layer: Any, qkvz: Tensor, ba: Tensor, out: Tensor) -> None:
    """vLLM's own method takes only the plain order, but for the profiling run the order does not matter."""
    if not layer.gqa_interleaved_layout or layer._tilestep.metadata(layer) is None:
        symbols.GDN_LAYER.get()._forward_core_fused_norm_packed(layer, qkvz, ba, out)
        return
    *qkv, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
    layer._forward_core_fused_norm(torch.cat([part.flatten(1) for part in qkv], 1), b, a, z, out)


def _kind_of(batch: Any) -> str:
    if batch.num_prefills:
        return MIXED if batch.num_decodes or batch.num_spec_decodes else PREFILL
    return SPECULATIVE if batch.num_spec_decodes else DECODE
