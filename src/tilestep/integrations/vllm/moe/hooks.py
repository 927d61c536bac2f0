"""Taking over a MoE layer's experts when vLLM builds it. The choice is made once, before any weight is loaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.experts import Experts
from tilestep.integrations.common.patches import Patches, same_name_subclass
from tilestep.integrations.vllm import describe, proving, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.moe import block_hooks, dispatch, kernel_layout
from tilestep.integrations.vllm.moe.contest import ExpertsContest
from tilestep.integrations.vllm.moe.experts import LAYERS, VllmExperts
from tilestep.integrations.vllm.moe.schemes import SCHEMES, Scheme
from tilestep.integrations.vllm.settings import Settings

_CALLS = "fused_moe"


def install(settings: Settings, patches: Patches) -> None:
    """Make each new layer ask us first."""
    stock, without_a_kernel = symbols.ROUTED_EXPERTS.get()._get_quant_method, symbols.WITHOUT_A_KERNEL.get()
    served = {name.get(): (scheme, _our_class(name.get(), scheme, stock)) for name, scheme in SCHEMES.items()}

    def _get_quant_method(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        def build_bare() -> Any:
            """vLLM's method, which has chosen no kernel and so pads no size for one."""
            with without_a_kernel():
                return stock(self, prefix, quant_config, moe_config)

        no_kernel = None
        try:
            method = stock(self, prefix, quant_config, moe_config)
        # vLLM has no kernel for this layer here, or `--moe-backend` names one that cannot run it. We may have one.
        except (NotImplementedError, ValueError) as error:
            try:
                method, no_kernel = build_bare(), error
            except (AssertionError, NotImplementedError, ValueError):
                raise error from None  # The trouble was not only the kernel.
        try:
            if type(method) not in served:
                raise Unsupported(f"vLLM loads it with {type(method).__name__}, whose format we do not serve")
            scheme, ours = served[type(method)]
            described = describe.experts(self, method, scheme, settings, vllm_has_kernel=no_kernel is None)
            policy = describe.policy("moe", settings, moe_config.device)
            experts = Experts(described, policy)
        except Unsupported as declined:
            tally.hand_back(LAYERS, str(declined))
            if no_kernel is not None:
                raise no_kernel from None
            return method
        tally.serve(LAYERS)
        method = build_bare()
        method.__class__ = ours
        method._tilestep = VllmExperts(moe_config, scheme.storage(method), experts)
        if described.exchanges_tokens:
            if reason := policy.refusal(describe.exchange(self)):
                tally.hand_back(dispatch.LAYERS, reason)
            else:
                tally.serve(dispatch.LAYERS)
                method._tilestep.dispatch = dispatch.Dispatch(moe_config, experts, settings)
        # Another process may have repacked such weights for vLLM's kernel, so vLLM must refuse them.
        method.supports_pre_processed_weights = False
        kernel_layout.holders.add(self)
        return method

    tally.watch(LAYERS, _CALLS)
    patches.set_methods(symbols.ROUTED_EXPERTS.get(), _get_quant_method)
    block_hooks.install(settings, patches)
    dispatch.install(settings, patches)


def _our_class(stock: type, scheme: Scheme, choose: Callable[..., Any]) -> type:
    """vLLM's method, with our kernels in place of its own. `choose` is vLLM's own choice of a method."""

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
        out: Tensor = self._tilestep.run(layer, x, topk_weights, topk_ids)
        tally.serve(_CALLS)
        return out

    def take_loaded_weights(self: Any, layer: Any) -> None:
        proving.settle_experts(partial(ExpertsContest, choose, scheme.last_step), layer)
        if layer.quant_method is self:
            self._tilestep.take_loaded_weights(layer)

    def get_fused_moe_quant_config(self: Any, layer: Any) -> None:
        """That would describe the weights to a kernel of vLLM's, and the layer has none."""

    members = {
        "apply": apply,
        scheme.last_step: take_loaded_weights,
        "get_fused_moe_quant_config": get_fused_moe_quant_config,
    }
    # vLLM's own answers are about a kernel of its own, which the layer does not have.
    answers = {
        "accepts_quantized_input": False,
        "is_monolithic": False,
        "supports_eplb": scheme.loads_replicas,
        "supports_internal_mk": True,  # vLLM's runner then leaves the exchange of tokens to `apply`.
    }
    return same_name_subclass(stock, {**members, **answers})
