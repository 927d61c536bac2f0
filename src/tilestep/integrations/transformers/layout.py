"""Telling whether an experts module computes what `fused_moe` does."""

from numbers import Real
from typing import Any

import torch
from torch import nn

from tilestep.formats import FORMATS
from tilestep.integrations.common.tally import Declined
from tilestep.integrations.transformers.swap import check_swappable
from tilestep.moe.arguments import MAX_TOP_K
from tilestep.moe.weights import ExpertWeights

PROJECTIONS = ("gate_up_proj", "down_proj")
_INTERFACE = "transformers.integrations.moe"
# transformers' own description of a layout. Any other flag that is set is a feature that we do not know.
_REQUIRED = {"has_gate": "it has no gate", "is_concatenated": "its gate and up rows are interleaved"}
_REFUSED = {
    "has_bias": "it has biases",
    "is_transposed": "its weights are transposed",
    "has_post_expert_norm": "it normalises each expert's output",
    "_is_expert_parallel": "transformers has already spread it over ranks",
}


def is_experts_layer(name: str, module: nn.Module) -> bool:
    """Whether it holds routed experts, in any form."""
    return hasattr(module, "is_concatenated") or name.rpartition(".")[2] == "experts" or _holds_a_bank(module)


def _holds_a_bank(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts") and any(p.dim() == 3 for p in module.parameters(recurse=False))


def check_layout(experts: Any) -> None:
    """Raise Declined unless it is two banks of plain floats, in our layout."""
    if getattr(type(experts).forward, "__globals__", {}).get("__name__") != _INTERFACE:
        raise Declined("it does not use transformers' experts interface")
    check_swappable(experts)
    flags = {name for name, value in vars(experts).items() if value is True}
    reasons = [reason for name, reason in _REQUIRED.items() if name not in flags]
    reasons += [reason for name, reason in _REFUSED.items() if name in flags]
    reasons += [f"it sets {name}" for name in sorted(flags - set(_REQUIRED)) if name.startswith(("has_", "is_"))]
    if reasons:
        raise Declined(reasons[0])
    banks = [getattr(experts, name, None) for name in PROJECTIONS]
    if not all(
        type(bank) is nn.Parameter and bank.dtype in FORMATS["float"].code_dtypes and not bank.is_meta for bank in banks
    ):
        raise Declined("its weights are not plain floats in memory")
    if others := sorted(set(experts.state_dict()) - set(PROJECTIONS)):
        raise Declined(f"it also holds {others[0]}")
    if isinstance(top_k := getattr(experts.config, "num_experts_per_tok", None), int) and top_k > MAX_TOP_K:
        raise Declined(f"a token has {top_k} routes, and ours go up to {MAX_TOP_K}")
    try:
        ExpertWeights(experts.gate_up_proj, experts.down_proj)
    except (TypeError, ValueError) as error:
        raise Declined(str(error)) from error


@torch.no_grad()
def swiglu_limit(experts: Any) -> float | None:
    """The limit with which our SwiGLU gives what the module's own gate gives. Raises Declined if there is none.

    Families write the same gate in several ways, and different gates under the same names, so it is run, not read.
    """
    noise = torch.randn((64, 2 * experts.down_proj.shape[2]), generator=torch.Generator().manual_seed(0), device="cpu")
    gate_up = noise.float() * torch.logspace(-1, 4, len(noise), dtype=torch.float32, device="cpu")[:, None]
    theirs, (gate, up) = experts._apply_gate(gate_up.clone()), gate_up.chunk(2, 1)
    named = (getattr(experts, name, None) for name in ("limit", "swiglu_limit"))
    for limit in (None, *(float(value) for value in named if isinstance(value, Real) and float(value) > 0)):
        cap = torch.inf if limit is None else limit
        ours = nn.functional.silu(gate.clamp(max=cap)) * up.clamp(-cap, cap)
        if theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-5, atol=1e-8):
            return limit
    raise Declined("its activation is not SwiGLU")
