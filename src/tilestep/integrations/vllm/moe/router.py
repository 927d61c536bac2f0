"""Reading one of vLLM's routers, with its gate, as a `Router`."""

from typing import Any

from tilestep._core.checks import Unsupported
from tilestep.integrations.vllm import reasons, symbols
from tilestep.integrations.vllm.linears import is_float_linear
from tilestep.moe.router.router import Router, Rule

_ROUTERS = (symbols.TOP_K_ROUTER, symbols.BIAS_ROUTER, symbols.GROUPED_ROUTER, symbols.CPU_ROUTER)


def is_plain_gate(gate: Any) -> bool:
    return any(kind.is_class_of(gate) for kind in symbols.GATES) and is_float_linear(gate) and not gate.skip_bias_add


class VllmRouter:
    """Building it raises Unsupported for a router that differs from ours. The tensors are looked up at each call."""

    def __init__(self, runner: Any) -> None:
        router = runner.router
        kind = next((kind for kind in _ROUTERS if kind.is_class_of(router)), None)
        if runner.gate is None:
            raise Unsupported(reasons.ROUTER_OUTSIDE)
        if not is_plain_gate(runner.gate) or runner.shared_expert_gate is not None:
            raise Unsupported("the router's gate is not a plain float one")
        special = ("custom_routing_function", "_hash_indices_table", "bias_vl")
        if kind is None or any(getattr(router, name, None) is not None for name in special):
            raise Unsupported("the model has its own way of routing")
        if router.eplb_state is not None:
            raise Unsupported(reasons.EPLB_ROUTES)
        grouped = getattr(router, "use_grouped_topk", kind is symbols.GROUPED_ROUTER)
        if grouped and router.num_expert_group >= router.global_num_experts:
            raise Unsupported("the router has no more experts than groups")
        # On a CPU, vLLM's plain softmax passes over its bias and its scale.
        self._corrects = kind is not symbols.TOP_K_ROUTER and (
            kind is not symbols.CPU_ROUTER or grouped or router.scoring_func != "softmax"
        )
        # A model's scale is in one of the two. The runner's multiplies the routed experts' sum, and not the shared one.
        scale = (router.routed_scaling_factor if self._corrects else 1) * runner.routed_scaling_factor
        groups, kept = (router.num_expert_group, router.topk_group) if grouped else (1, 1)
        self._rule = Rule(router.top_k, router.scoring_func, bool(router.renormalize), groups, kept, float(scale))
        self.of(runner)._check()

    def of(self, runner: Any) -> Router:
        correction = runner.router.e_score_correction_bias if self._corrects else None
        return Router._unchecked(runner.gate.weight, runner.gate.bias, correction, self._rule)
