"""A layer's routed experts beside vLLM's, while their tensors still lie as the checkpoint has them."""

import copy
import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.contest import PLAIN_TOLERANCE, QUANTISED_TOLERANCE, Contest, Pair, Size
from tilestep.integrations.common.self_check import noise
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.counting import logger, tally
from tilestep.integrations.vllm.moe import dispatch, kernel_layout
from tilestep.integrations.vllm.moe.experts import LAYERS, VllmExperts
from tilestep.integrations.vllm.twins import twin_of


def kind_of(layer: Any) -> str:
    config, layout = layer.moe_config, layer.quant_method._tilestep.layout
    return (
        f"{layout.format.key}, {str(config.in_dtype).removeprefix('torch.')}, top {config.experts_per_token} of "
        f"{config.num_experts} over {config.moe_parallel_config.ep_size} ranks, "
        f"{config.hidden_dim} x {config.intermediate_size_per_partition}, {config.activation.value}"
    ) + ", with biases" * layout.biased


class ExpertsContest(Contest):
    """Each side lays out a twin, which takes one layer's memory until the contest is dropped.

    `choose(layer, prefix, quant_config, moe_config)` is vLLM's own choice of a method, and `last_step` names the step
    in which that method lays the weights out.
    """

    name = "the experts"

    def __init__(self, choose: Callable[..., Any], last_step: str, layer: Any) -> None:
        self._layer, self._choose, self._last_step = layer, choose, last_step
        self._experts: VllmExperts = layer.quant_method._tilestep
        self.kind = kind_of(layer)
        self.tolerance = PLAIN_TOLERANCE if self._experts.layout.format.name == "float" else QUANTISED_TOLERANCE

    def pair(self, size: Size, seed: int) -> Pair:
        config, twin = self._layer.moe_config, self._theirs
        like = torch.empty(0, dtype=config.in_dtype, device=next(self._layer.parameters()).device)
        x = noise(size.tokens, config.hidden_dim, like=like, seed=seed)
        logits = noise(size.tokens, config.num_experts, like=like.float(), seed=seed)
        best, ids = logits.topk(config.experts_per_token)
        routes = best.softmax(1), ids.int()
        if routes_itself := twin is not None and twin.quant_method.is_monolithic:
            logits = _without_ties(logits).to(config.router_logits_dtype)

        def theirs() -> list[Tensor]:
            if routes_itself:
                return [twin.quant_method.apply_monolithic(twin, x.clone(), logits)]
            return [twin.quant_method.apply(twin, x.clone(), *routes, None, None)]

        def ours(**options: Any) -> list[Tensor]:
            chosen = self._router._compute_routing(x, logits, torch.int32) if routes_itself else routes
            return [self._experts.run_alone(self._ours, x.clone(), *chosen, **options)]

        # A scale that was fixed for the model's own activations would clip ours.
        is_static = any("input" in name and "scale" in name for name, _ in self._layer.named_parameters(recurse=False))
        return Pair(ours, theirs, plain=partial(ours, backend="torch") if twin is None or is_static else None)

    def hand_back(self, reason: str) -> None:
        layer = self._layer
        try:
            layer.quant_method = self._method_for(layer)
            getattr(layer.quant_method, self._last_step)(layer)
        except Exception as error:
            raise RuntimeError(
                f"tilestep cannot serve {self.title}, since {reason}. vLLM cannot take them as they were loaded "
                f"({error}); start it without the moe part, as in TILESTEP_VLLM=conv,slots,gdn,layer"
            ) from error
        kernel_layout.holders.discard(layer)
        tally.take_back(LAYERS, reason)
        if self._experts.dispatch is not None:
            tally.take_back(dispatch.LAYERS, reason)

    @cached_property
    def _router(self) -> Any:
        return symbols.CURRENT_CONFIG.get()().compilation_config.static_forward_context[self._layer.layer_name].router

    @cached_property
    def _ours(self) -> Any:
        twin = twin_of(self._layer, own_weights=self._experts.repacks)
        self._experts.take_loaded_weights(twin)
        return twin

    @cached_property
    def _theirs(self) -> Any:
        """A twin that exchanges no tokens with other ranks, or None if vLLM cannot run these tensors."""
        twin = twin_of(self._layer, own_weights=True)
        config = twin.moe_config = copy.copy(twin.moe_config)
        config.moe_parallel_config = dataclasses.replace(config.moe_parallel_config, dp_size=1, dp_rank=0, sp_size=1)
        try:
            twin.quant_method = self._method_for(twin)
            getattr(twin.quant_method, self._last_step)(twin)
        except Exception as error:
            logger.info("vLLM cannot run %s as they were loaded: %r", self.title, error)
            return None
        return twin

    def _method_for(self, layer: Any) -> Any:
        """vLLM's method, as it would be had it created the layer's tensors. It must not want them in other shapes."""
        config = layer.moe_config
        if layer.expert_map is not None and symbols.PLATFORM.get().is_cpu():
            raise Unsupported("its CPU kernels would read the experts of other ranks")
        method = self._choose(layer, layer.layer_name, layer.quant_config, config)
        if config.moe_parallel_config.enable_eplb and not method.supports_eplb:
            raise Unsupported("its kernel does not work with EPLB")
        hidden, intermediate = method.maybe_roundup_sizes(
            config.hidden_dim, config.intermediate_size_per_partition, config.in_dtype, config.moe_parallel_config
        )
        empty = twin_of(layer)
        vars(empty).update(_parameters={}, _buffers={}, _modules={})
        with torch.device("meta"):
            method.create_weights(
                layer=empty, num_experts=config.num_local_experts, hidden_size=hidden,
                intermediate_size_per_partition=intermediate, params_dtype=layer.params_dtype,
                unpadded_hidden_size=config.hidden_dim_unpadded, global_num_experts=config.num_experts,
                weight_loader=layer.weight_loader,
            )  # fmt: skip
        if any(weight.shape != getattr(layer, name).shape for name, weight in empty.named_parameters()):
            raise Unsupported("its kernel needs them padded")
        return method


def _without_ties(logits: Tensor) -> Tensor:
    """Logits in the same order, of which the best 64 differ even in bf16."""
    places = logits.argsort(1, descending=True).argsort(1)
    return torch.where(places < 64, 2 - places / 16, -4)
