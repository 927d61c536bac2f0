"""Putting our core in the place of a delta-rule layer's own, as vLLM builds the layer."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.seams import find, find_like, namesake, require_fields, require_methods
from tilestep.integrations.common.tally import REFUSALS, Declined
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.gdn import metadata
from tilestep.integrations.vllm.gdn.served import CHECKPOINTS, CONTEXT, COUNTED_AS, DIM_FIRST, ServedLayer
from tilestep.integrations.vllm.settings import Settings

_LAYER = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention"
_METADATA = "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata"
_USED = {
    f"{_LAYER}.forward_cuda": "(self, hidden_states, qkvz_input=None)",
    f"{_LAYER}._forward_core_fused_norm": "(self, mixed_qkv, b, a, output_gate, core_attn_out)",
    f"{_LAYER}.fix_query_key_value_ordering": "(self, mixed_qkvz, mixed_ba)",
    f"{_LAYER}.split_ba": "(self, ba)",
    CONTEXT: "()",
    DIM_FIRST: "()",
}
_FIELDS = (
    "num_prefills num_decodes num_spec_decodes num_actual_tokens checkpoint has_initial_state num_accepted_tokens "
    "spec_query_start_loc spec_state_indices_tensor spec_token_indx "
    "non_spec_query_start_loc non_spec_state_indices_tensor non_spec_token_indx"
)
_LAYERS = "gdn_layers"


def prepare(settings: Settings) -> Callable[[], None]:
    """Check vLLM's layer, and return what makes each new one ask us."""
    for path, parameters in _USED.items():
        find_like(path, parameters)
    require_fields(_METADATA, _FIELDS.split())
    stock, build, reuse_metadata = find(_LAYER), find(_LAYER).__init__, metadata.prepare()

    def bind_kv_cache(self: Any, kv_cache: Tensor) -> None:
        stock.bind_kv_cache(self, kv_cache)
        self._tilestep.warm_up(self)

    def _forward_core_fused_norm_packed(self: Any, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        if not self._tilestep.run(self, mixed_qkvz, ba, core_attn_out):
            _run_vllms_core(stock, self, mixed_qkvz, ba, core_attn_out)

    methods = {method.__name__: method for method in (bind_kv_cache, _forward_core_fused_norm_packed)}
    require_methods(_LAYER, methods)
    ours = namesake(stock, methods)

    @wraps(build)
    def build_and_ask(self: Any, *arguments: Any, **keywords: Any) -> None:
        build(self, *arguments, **keywords)
        try:
            if type(self) is not stock:
                raise Declined(f"the model has its own kind of layer, {type(self).__name__}")
            self._tilestep = ServedLayer(self, settings)
        except REFUSALS as reason:
            tally.hand_back(_LAYERS, str(reason), logging.INFO)
        else:
            self.__class__ = ours
            # With these, every step reaches the method above, on every platform.
            self.enable_fused_gdn_spec_decode, self._forward_method = True, self.forward_cuda
            tally.serve(_LAYERS)

    def install() -> None:
        tally.watch(_LAYERS, *COUNTED_AS.values(), CHECKPOINTS, metadata.REUSED)
        stock.__init__ = build_and_ask
        reuse_metadata()

    return install


def _run_vllms_core(stock: Any, layer: Any, qkvz: Tensor, ba: Tensor, out: Tensor) -> None:
    """vLLM's own method takes only the plain order, but for the profiling run the order does not matter."""
    if not layer.gqa_interleaved_layout or layer._tilestep.metadata(layer) is None:
        stock._forward_core_fused_norm_packed(layer, qkvz, ba, out)
        return
    *qkv, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
    layer._forward_core_fused_norm(torch.cat([part.flatten(1) for part in qkv], 1), b, a, z, out)
