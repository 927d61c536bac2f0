"""A block that we serve, and why one must stay with vLLM."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.block.router import ServedRouter
from tilestep.integrations.vllm.block.shared import ServedShared
from tilestep.integrations.vllm.settings import Settings, on_request
from tilestep.moe.block.api import moe_block
from tilestep.moe.warmup import plan_size_classes


class ServedBlock:
    """For a runner whose routed experts we serve. Raises ValueError or TypeError if we cannot serve the rest."""

    def __init__(self, runner: Any, settings: Settings) -> None:
        self._router = ServedRouter(runner)
        self._shared = None if runner.shared_experts is None else ServedShared(runner.shared_experts._layer)
        if reason := _wrong_arithmetic(runner) or _not_wanted(runner, settings):
            raise Unsupported(reason)
        self._padding_mask, self._warm = symbols.PADDING_MASK.get(), False
        for linear in (runner.gate, *(runner.shared_experts.modules() if self._shared else ())):
            linear._cpu_skip_gemm_dispatch = True  # On a CPU, vLLM would otherwise free the weight once it is packed.

    def check_loaded(self, runner: Any) -> None:
        """Raises ValueError or TypeError if vLLM has left the shared expert in a layout that we cannot read."""
        if self._shared:
            self._shared.of(runner.shared_experts._layer)[0]._check()

    def run(self, runner: Any, x: Tensor) -> Tensor:
        """This rank's share of the block's result."""
        if runner.router.capture_fn is not None or runner.router._routing_replay_out is not None:
            raise Unsupported("the routed experts are being recorded")
        layer, experts = runner.routed_experts, runner.routed_experts.quant_method._tilestep
        shared, gate = self._shared.of(runner.shared_experts._layer) if self._shared else (None, None)
        run = partial(
            moe_block, router=self._router.of(runner), weights=experts.weights(layer), shared=shared, shared_gate=gate,
            activation=experts.activation, swiglu_limit=layer.moe_config.swiglu_limit, expert_map=layer.expert_map,
            static_weights=True, backend=experts.backend,
        )  # fmt: skip
        padding = self._padding_mask(len(x))
        if not self._warm:  # A layer's first call is vLLM's profiling run.
            plan_size_classes(run, layer.moe_config.max_num_tokens, x=x, padding_mask=padding, out=x)
            self._warm = True
        return run(x, padding_mask=padding)


def _wrong_arithmetic(runner: Any) -> str | None:
    config = runner.moe_config
    if runner.routed_input_transform is not None or runner.routed_output_transform is not None:
        return "the routed experts work on a projection of the hidden state"
    if runner.routed_experts.apply_router_weight_on_input:
        return "a route's weight applies to its input"
    if runner.gate.weight.shape != (config.num_experts, config.hidden_dim):
        return "the experts are padded, or are not the router's"
    if runner.shared_experts is None:
        return None
    if config.activation.value != "silu" or config.swiglu_limit is not None:
        return "the shared expert has another activation than the routed ones"
    guarded = runner.routed_scale_mode is symbols.FP16_GUARD.get() and runner.routed_scaling_factor != 1
    return "in fp16, the model scales its shared expert down" if guarded and config.in_dtype == torch.float16 else None


def _not_wanted(runner: Any, settings: Settings) -> str | None:
    if runner.moe_config.dp_size > 1 or runner.moe_config.is_sequence_parallel:
        return "the ranks exchange their tokens"
    if symbols.BATCH_INVARIANT.get():
        return "VLLM_BATCH_INVARIANT is set, and our router rounds differently in other batch sizes"
    if settings.backend is None and symbols.PLATFORM.get().is_cpu():
        return on_request("block", on_cpu=True)
    return None
