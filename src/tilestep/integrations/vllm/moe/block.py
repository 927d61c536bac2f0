"""A whole MoE block of vLLM's: its router and its shared expert, around routed experts that we serve."""

from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.contest import Limit
from tilestep.integrations.vllm import describe, symbols
from tilestep.integrations.vllm.linears import release
from tilestep.integrations.vllm.moe.router import VllmRouter
from tilestep.integrations.vllm.moe.shared import VllmShared
from tilestep.integrations.vllm.settings import Settings

BLOCKS = "moe_blocks"


class VllmBlock:
    """Building it raises Unsupported if the runner's router and shared expert stay with vLLM."""

    def __init__(self, runner: Any, settings: Settings) -> None:
        self.router = VllmRouter(runner)
        self.shared = None if runner.shared_experts is None else VllmShared(runner.shared_experts._layer)
        describe.policy("moe", settings).require(describe.block(runner, self.shared.format if self.shared else None))
        if self.shared and self.shared.format.packed:
            describe.policy("moe", settings, runner.moe_config.device).require(describe.copy())
            self.shared.keep_copies(runner.shared_experts._layer)
        self.limit: Limit | None = None
        self._padding_mask = symbols.PADDING_MASK.get()
        for linear in (runner.gate, *(runner.shared_experts.modules() if self.shared else ())):
            linear._cpu_skip_gemm_dispatch = True  # On a CPU, vLLM would otherwise free the weight once it is packed.

    def check_loaded(self, runner: Any) -> None:
        """Raise Unsupported if vLLM has left the shared expert in a layout that we cannot read."""
        if self.shared:
            self.shared.of(runner.shared_experts._layer)[0]._check()

    def run(self, runner: Any, x: Tensor, **options: Any) -> Tensor:
        """This rank's share of the block's result."""
        experts = runner.routed_experts.quant_method._tilestep.experts
        return experts.run_block(x, padding_mask=self._padding_mask(len(x)), **self.operands(runner), **options)

    def operands(self, runner: Any) -> dict[str, Any]:
        """The keywords of `moe_block` that hold the layer's tensors, as they lie now."""
        if runner.router.capture_fn is not None or runner.router._routing_replay_out is not None:
            raise Unsupported("the routed experts are being recorded")
        layer, routed = runner.routed_experts, runner.routed_experts.quant_method._tilestep
        shared, gate = self.shared.of(runner.shared_experts._layer) if self.shared else (None, None)
        tensors = {"router": self.router.of(runner), "weights": routed.weights(layer), "expert_map": layer.expert_map}
        return {**tensors, "shared": shared, "shared_gate": gate}


def give_back(runner: Any) -> None:
    """Make a runner whose block we had taken vLLM's own again."""
    runner.__class__ = symbols.RUNNER.get()
    del runner._tilestep
    release(runner.gate, *(runner.shared_experts.modules() if runner.shared_experts else ()))


def run_vllms_block(runner: Any, x: Tensor) -> Tensor:
    """vLLM's router and shared expert, around our routed experts."""
    result = runner._forward_impl(x, x, x)
    shared, routed = runner._maybe_apply_routed_scale_to_output(
        *(result if isinstance(result, tuple) else (None, result))
    )
    return routed if shared is None else shared + routed
