"""Putting our core in the place of a delta-rule layer's own, as vLLM builds the layer."""

import logging
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.patches import Patches, same_name_subclass
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.gdn import metadata
from tilestep.integrations.vllm.gdn.mixer import CHECKPOINTS, STEPS, VllmMixer
from tilestep.integrations.vllm.settings import Settings

_LAYERS = "gdn_layers"


def install(settings: Settings, patches: Patches) -> None:
    """Make each new layer ask us."""
    stock = symbols.GDN_LAYER.get()
    build = stock.__init__

    def bind_kv_cache(self: Any, kv_cache: Tensor) -> None:
        stock.bind_kv_cache(self, kv_cache)
        self._tilestep.warm_up(self)

    def _forward_core_fused_norm_packed(self: Any, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        if not self._tilestep.run(self, mixed_qkvz, ba, core_attn_out):
            _run_vllms_core(stock, self, mixed_qkvz, ba, core_attn_out)

    methods = {method.__name__: method for method in (bind_kv_cache, _forward_core_fused_norm_packed)}
    ours = same_name_subclass(stock, methods)

    @wraps(build)
    def build_and_ask(self: Any, *arguments: Any, **keywords: Any) -> None:
        build(self, *arguments, **keywords)
        try:
            if type(self) is not stock:
                raise Unsupported(f"the model has its own kind of layer, {type(self).__name__}")
            self._tilestep = VllmMixer(self, settings)
        except Unsupported as reason:
            tally.hand_back(_LAYERS, str(reason), logging.INFO)
        else:
            self.__class__ = ours
            # With these, every step reaches the method above, on every platform.
            self.enable_fused_gdn_spec_decode, self._forward_method = True, self.forward_cuda
            tally.serve(_LAYERS)

    tally.watch(_LAYERS, *STEPS, CHECKPOINTS, metadata.REUSED)
    patches.set(stock, "__init__", build_and_ask)
    metadata.install(patches)


def _run_vllms_core(stock: Any, layer: Any, qkvz: Tensor, ba: Tensor, out: Tensor) -> None:
    """vLLM's own method takes only the plain order, but for the profiling run the order does not matter."""
    if not layer.gqa_interleaved_layout or layer._tilestep.metadata(layer) is None:
        stock._forward_core_fused_norm_packed(layer, qkvz, ba, out)
        return
    *qkv, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
    layer._forward_core_fused_norm(torch.cat([part.flatten(1) for part in qkv], 1), b, a, z, out)
