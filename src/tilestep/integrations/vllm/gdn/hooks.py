"""Putting our core in the place of a delta-rule layer's own, as vLLM builds the layer."""

import logging
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.patches import Patches, same_name_subclass
from tilestep.integrations.vllm import proving, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.gdn import metadata
from tilestep.integrations.vllm.gdn.contest import MixerContest
from tilestep.integrations.vllm.gdn.mixer import CHECKPOINTS, LAYERS, STEPS, VllmMixer, run_vllms_core
from tilestep.integrations.vllm.settings import Settings


def install(settings: Settings, patches: Patches) -> None:
    """Make each new layer ask us."""
    stock = symbols.GDN_LAYER.get()

    def bind_kv_cache(self: Any, kv_cache: Tensor) -> None:
        stock.bind_kv_cache(self, kv_cache)
        self._tilestep.warm_up(self)

    def _forward_core_fused_norm_packed(self: Any, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        if not self._tilestep.run(self, mixed_qkvz, ba, core_attn_out):
            run_vllms_core(self, mixed_qkvz, ba, core_attn_out)

    methods = {method.__name__: method for method in (bind_kv_cache, _forward_core_fused_norm_packed)}
    ours = same_name_subclass(stock, methods)

    def take_over(layer: Any) -> None:
        if type(layer) is not stock:
            raise Unsupported(f"the model has its own kind of layer, {type(layer).__name__}")
        layer._tilestep, layer.__class__ = VllmMixer(layer, settings), ours
        # With these, every step reaches the method above, on every platform.
        layer.enable_fused_gdn_spec_decode, layer._forward_method = True, layer.forward_cuda
        proving.enter(MixerContest, layer)

    tally.watch(LAYERS, *STEPS, CHECKPOINTS, metadata.REUSED)
    patches.after(stock, "__init__", lambda layer: tally.attempt(LAYERS, lambda: take_over(layer), logging.INFO))
    metadata.install(patches)
