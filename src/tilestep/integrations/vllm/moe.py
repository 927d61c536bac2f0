"""Taking over a MoE layer's experts when vLLM builds it. The choice is made once, before any weight is loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilestep.formats import FORMATS
from tilestep.integrations.common.seams import find, find_like, namesake, require_fields
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.schemes import CONFIG_FIELDS, PARALLEL_FIELDS, SCHEMES, Scheme, refusal
from tilestep.integrations.vllm.settings import Settings
from tilestep.moe.api import fused_moe
from tilestep.moe.arguments import MoeCall
from tilestep.moe.warmup import plan_size_classes
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.layout import Layout

_MOE = "vllm.model_executor.layers.fused_moe"
_LAYER = f"{_MOE}.routed_experts:RoutedExperts"
_WITHOUT_A_KERNEL = "vllm.model_executor.layers.quantization.online.requantization:skip_checkpoint_backend_selection"
_LAYERS, _CALLS = "moe_layers", "fused_moe"


def prepare(settings: Settings) -> Callable[[], None]:
    """Check vLLM's classes, and return what makes each new layer ask us first."""
    require_fields(f"{_MOE}.config:FusedMoEConfig", CONFIG_FIELDS)
    require_fields(f"{_MOE}.config:FusedMoEParallelConfig", PARALLEL_FIELDS)
    require_fields(f"{_MOE}.runner.moe_runner:MoERunner", ("do_naive_dispatch_combine",))
    without_a_kernel = find_like(_WITHOUT_A_KERNEL, "()")
    served = {find(path): (scheme, _our_class(path, scheme, settings)) for path, scheme in SCHEMES.items()}

    def _get_quant_method(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        def build_bare() -> Any:
            """vLLM's method, which has chosen no kernel and so pads no size for one."""
            with without_a_kernel():
                return stock(self, prefix, quant_config, moe_config)

        no_kernel = None
        try:
            method = stock(self, prefix, quant_config, moe_config)
        except NotImplementedError as error:  # vLLM has no kernel for this layer here, but we may have one.
            method, no_kernel = build_bare(), error
        if type(method) not in served:
            reason: str | None = f"vLLM loads it with {type(method).__name__}, whose format we do not serve"
        else:
            scheme, ours = served[type(method)]
            if (reason := refusal(self, scheme, settings)) is None:
                tally.serve(_LAYERS)
                method = build_bare()
                method.__class__ = ours
                # Another process may have repacked such weights for vLLM's kernel, so vLLM must refuse them.
                method.supports_pre_processed_weights = False
                return method
        tally.hand_back(_LAYERS, str(reason))
        if no_kernel is not None:
            raise no_kernel
        return method

    stock = find_like(f"{_LAYER}._get_quant_method", _get_quant_method)

    def install() -> None:
        tally.watch(_LAYERS, _CALLS)
        find(_LAYER)._get_quant_method = _get_quant_method

    return install


def _our_class(path: str, scheme: Scheme, settings: Settings) -> type:
    """vLLM's method, with our kernels in place of its own."""
    layout, backend = Layout(FORMATS[scheme.format]), settings.backend

    def apply(
        self: Any,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """vLLM's runner runs the shared experts itself."""
        # The tensors are looked up at each call, since offloading and reloading bring new ones.
        weights = ExpertWeights._unchecked(layout, [getattr(layer, name) for name in scheme.tensors])
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        expert_map, limit = layer.expert_map, self.moe.swiglu_limit
        if not torch.compiler.is_compiling() and not self._tilestep_warm:
            # A layer's first call is vLLM's profiling run. Planning every batch size now spares the first requests.
            call = MoeCall(x, weights, topk_ids, topk_weights, expert_map, None, None, "silu", limit, None, x, backend)
            plan_size_classes(call, self.moe.max_num_tokens * self.moe.dp_size)
            self._tilestep_warm = True
        out = fused_moe(x, weights, topk_ids, topk_weights, expert_map=expert_map, swiglu_limit=limit, backend=backend)
        tally.serve(_CALLS)
        return out

    def keep_the_weights(self: Any, layer: Any) -> None:
        """Our kernels read them as they were loaded."""

    find_like(f"{path}.apply", apply)
    find_like(f"{path}.{scheme.repack}", keep_the_weights)
    members = {"apply": apply, scheme.repack: keep_the_weights, "is_monolithic": False, "_tilestep_warm": False}
    return namesake(find(path), members)
