"""Taking over a MoE layer's experts when vLLM builds it. The choice is made once, before any weight is loaded."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilestep.integrations.common.seams import find, find_like, namesake, require_fields, require_methods
from tilestep.integrations.common.tally import Declined
from tilestep.integrations.vllm import dispatch
from tilestep.integrations.vllm.block import runner
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.experts import REPLACE_PARAMETER, ServedExperts
from tilestep.integrations.vllm.refusals import CONFIG_FIELDS, PARALLEL_FIELDS, refusal
from tilestep.integrations.vllm.schemes import SCHEMES, Scheme
from tilestep.integrations.vllm.settings import Settings

_MOE = "vllm.model_executor.layers.fused_moe"
_LAYER = f"{_MOE}.routed_experts:RoutedExperts"
_WITHOUT_A_KERNEL = "vllm.model_executor.layers.quantization.online.requantization:skip_checkpoint_backend_selection"
_LAYERS, _CALLS = "moe_layers", "fused_moe"


def prepare(settings: Settings) -> Callable[[], None]:
    """Check vLLM's classes, and return what makes each new layer ask us first."""
    require_fields(f"{_MOE}.config:FusedMoEConfig", CONFIG_FIELDS)
    require_fields(f"{_MOE}.config:FusedMoEParallelConfig", PARALLEL_FIELDS)
    require_fields(f"{_MOE}.runner.moe_runner:MoERunner", ("do_naive_dispatch_combine",))
    find_like(REPLACE_PARAMETER, "(layer, param_name, new_tensor)")
    without_a_kernel = find_like(_WITHOUT_A_KERNEL, "()")
    served = {find(path): (scheme, _our_class(path, scheme)) for path, scheme in SCHEMES.items()}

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
                raise Declined(f"vLLM loads it with {type(method).__name__}, whose format we do not serve")
            scheme, ours = served[type(method)]
            if reason := refusal(self, scheme, scheme.storage(method), settings, no_kernel is None):
                raise Declined(reason)
        except Declined as declined:
            tally.hand_back(_LAYERS, str(declined))
            if no_kernel is not None:
                raise no_kernel from None
            return method
        tally.serve(_LAYERS)
        method = build_bare()
        method.__class__ = ours
        method._tilestep = ServedExperts(moe_config, scheme.storage(method), settings.backend)
        if dispatch.is_wanted(moe_config, settings):
            if reason := dispatch.Dispatch.refusal(self):
                tally.hand_back(dispatch.LAYERS, reason)
            else:
                tally.serve(dispatch.LAYERS)
                method._tilestep.dispatch = dispatch.Dispatch(moe_config, method._tilestep.activation, settings)
        # Another process may have repacked such weights for vLLM's kernel, so vLLM must refuse them.
        method.supports_pre_processed_weights = False
        return method

    stock = find_like(f"{_LAYER}._get_quant_method", _get_quant_method)
    install_block, install_dispatch = runner.prepare(settings), dispatch.prepare(settings)

    def install() -> None:
        tally.watch(_LAYERS, _CALLS)
        find(_LAYER)._get_quant_method = _get_quant_method
        install_block()
        install_dispatch()

    return install


def _our_class(path: str, scheme: Scheme) -> type:
    """vLLM's method, with our kernels in place of its own."""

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
        self._tilestep.take_loaded_weights(layer)

    def get_fused_moe_quant_config(self: Any, layer: Any) -> None:
        """That would describe the weights to a kernel of vLLM's, and the layer has none."""

    members = {
        "apply": apply,
        scheme.last_step: take_loaded_weights,
        "get_fused_moe_quant_config": get_fused_moe_quant_config,
    }
    require_methods(path, members)
    require_fields(path, ("supports_internal_mk", "supports_eplb"))
    # If this is true, vLLM's runner leaves the exchange of tokens to `apply`.
    exchanges = property(lambda self: self._tilestep.dispatch is not None)
    # vLLM's own answers are about a kernel of its own, which the layer does not have.
    answers = {"is_monolithic": False, "supports_internal_mk": exchanges, "supports_eplb": scheme.loads_replicas}
    return namesake(find(path), {**members, **answers})
