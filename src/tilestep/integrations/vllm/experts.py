"""int8 experts for vLLM's modular MoE kernel."""

from typing import Any

import torch
from torch import Tensor

from tilestep._core.target import BackendError, kernel_target
from tilestep.integrations.vllm.ledger import logger, tally
from tilestep.integrations.vllm.settings import Settings
from tilestep.moe.calls import MAX_TOP_K
from tilestep.moe.ops import fused_moe
from tilestep.moe.warmup import warmup
from tilestep.moe.weights import BANKS, ExpertWeights

# What is read of vLLM's descriptions of a layer.
LAYER_FIELDS = ("activation", "experts_per_token", "has_bias", "is_lora_enabled", "moe_parallel_config", "device")
PARALLEL_FIELDS = ("use_all2all_kernels", "use_ag_rs_all2all_kernels", "use_passthrough_all2all", "all2all_backend")
_EXTRAS = ("w1_bias", "w2_bias", "w1_zp", "w2_zp", "a1_scale", "a2_scale", "block_shape")
QUANT_FIELDS = (*_EXTRAS, "w1_scale", "w2_scale", "use_int8_w8a8", "use_int8_w8a16", "per_act_token_quant")

_WHOLE_BANKS = (-1,) * len(BANKS)
_warmed: set[tuple[object, ...]] = set()


def layer_refusal(config: Any, backend: str | None) -> str | None:
    """Why a layer with this `FusedMoEConfig` cannot be served, or None."""
    parallel = config.moe_parallel_config
    if config.activation.value != "silu":
        return f"the activation is {config.activation.value}, not silu"
    if config.has_bias:
        return "the experts have biases"
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if config.experts_per_token > MAX_TOP_K:
        return f"top-k is {config.experts_per_token}, above {MAX_TOP_K}"
    if parallel.use_passthrough_all2all or (parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels):
        return f"the all-to-all back end is {parallel.all2all_backend}"
    try:
        kernel_target(backend, torch.empty(0, device=config.device).device)
    except BackendError as error:
        return str(error)
    return None


def weights_refusal(quant: Any, activation: Any, weight_only: bool) -> str | None:
    """The same for what is known once the weights are loaded. `weight_only` admits W8A16 layers."""
    for name in _EXTRAS:
        if getattr(quant, name) is not None:
            return f"the layer has a {name}"
    if activation.alpha != 1 or activation.beta != 0:
        return "the activation has an alpha or a beta"
    if activation.clamp_limit is not None and not activation.clamp_limit > 0:
        return f"the SwiGLU limit is {activation.clamp_limit}"
    if quant.use_int8_w8a16:
        return None if weight_only else "the layer is W8A16; TILESTEP_VLLM_FORCE_W8A8=1 would run it as W8A8"
    if not (quant.use_int8_w8a8 and quant.per_act_token_quant):
        return "the activations are not int8 with a scale per token"
    return None


def experts_class(stock: type, settings: Settings, on_cpu: bool, scheme: tuple[Any, Any]) -> type:
    """A subclass of vLLM's `TritonExperts`, which is left to compute whatever turns out not to be ours.

    `scheme` is vLLM's pair of keys for int8 weights per channel and int8 activations per token.
    """
    layers, calls = tally("moe_layers"), tally("fused_moe")
    parent: Any = stock

    class TilestepExperts(parent):  # type: ignore[misc]
        def __init__(self, moe_config: Any, quant_config: Any, *, activation_key: Any = None) -> None:
            super().__init__(moe_config, quant_config, activation_key=activation_key)
            # vLLM's own CPU experts quantise the activations of a weight-only layer too.
            self._refusal = weights_refusal(quant_config, self.activation_config, on_cpu or settings.force_w8a8)
            self._warm = False
            if self._refusal:
                layers.decline(self._refusal)
            else:
                layers.serve()

        @staticmethod
        def is_supported_config(
            cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
        ) -> tuple[bool, str | None]:
            if (weight_key, activation_key) != scheme:
                reason: str | None = "the scheme is not symmetric int8, per channel for weights and per token for x"
            else:
                reason = layer_refusal(moe_config, settings.backend)
            if reason is None:
                supported, reason = parent.is_supported_config(
                    cls, moe_config, weight_key, activation_key, activation_format
                )
                if supported:
                    return True, None
            layers.decline(str(reason))
            return False, reason

        @staticmethod
        def _supports_current_device() -> bool:
            return on_cpu or parent._supports_current_device()

        @staticmethod
        def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
            return on_cpu or parent._supports_quant_scheme(weight_key, activation_key)

        def _why_not(self) -> str | None:
            # A model may set this hook at any time after construction.
            return self._refusal if self.post_gemm2_hook is None else "the model wants each route's unweighted result"

        @property
        def expects_unquantized_inputs(self) -> bool:
            return self._why_not() is None or super().expects_unquantized_inputs

        def workspace_shapes(
            self,
            M: int,
            N: int,
            K: int,
            topk: int,
            global_num_experts: int,
            local_num_experts: int,
            expert_tokens_meta: Any,
            activation: Any,
        ) -> tuple[tuple[int, ...], ...]:
            if self._why_not() is None:
                return (0,), (0,), (M, K)
            return super().workspace_shapes(
                M, N, K, topk, global_num_experts, local_num_experts, expert_tokens_meta, activation
            )

        def apply(
            self,
            output: Tensor,
            hidden_states: Tensor,
            w1: Tensor,
            w2: Tensor,
            topk_weights: Tensor,
            topk_ids: Tensor,
            activation: Any,
            global_num_experts: int,
            expert_map: Tensor | None,
            a1q_scale: Tensor | None,
            a2_scale: Tensor | None,
            workspace13: Tensor,
            workspace2: Tensor,
            expert_tokens_meta: Any,
            apply_router_weight_on_input: bool,
        ) -> Any:
            reason = self._why_not()
            if reason is not None:
                calls.decline(reason)
                return super().apply(
                    output, hidden_states, w1, w2, topk_weights, topk_ids, activation, global_num_experts, expert_map,
                    a1q_scale, a2_scale, workspace13, workspace2, expert_tokens_meta, apply_router_weight_on_input,
                )  # fmt: skip
            if activation is not self.moe_config.activation:
                raise ValueError(
                    f"activation is {activation}, but the layer was built for {self.moe_config.activation}"
                )
            banks = (w1, w2, self.quant_config.w1_scale, self.quant_config.w2_scale)
            if torch.compiler.is_compiling():
                weights = ExpertWeights(*banks)
            else:
                # Unchecked, since the operator checks each new shape. Not kept, since offloading brings new tensors.
                weights = ExpertWeights._unpack(banks, _WHOLE_BANKS, None)
                if not self._warm:
                    _warm_up(weights, topk_ids.shape[1], hidden_states.dtype, expert_map, settings.backend)
                    self._warm = True
            fused_moe(
                hidden_states,
                weights,
                topk_ids,
                # vLLM has already multiplied x by them.
                torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
                expert_map=expert_map,
                swiglu_limit=self.activation_config.clamp_limit,
                out=output,
                backend=settings.backend,
            )
            calls.serve()
            return None

    return TilestepExperts


def _warm_up(
    weights: ExpertWeights, top_k: int, dtype: torch.dtype, expert_map: Tensor | None, backend: str | None
) -> None:
    """A layer's first call is vLLM's profiling run. Compiling for every batch size then spares the first requests."""
    key = (repr(weights), top_k, dtype, None if expert_map is None else len(expert_map), backend)
    if key not in _warmed:
        logger.info("tilestep is preparing its kernels for %s", weights)
        warmup(weights, top_k, dtype=dtype, expert_map=expert_map, backend=backend)
        _warmed.add(key)
