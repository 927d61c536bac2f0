"""`warmup`, which takes a layer of either family."""

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, check_int
from tilestep.moe.router.router import Router
from tilestep.moe.warmup import plan_layer
from tilestep.moe.weights import ExpertWeights
from tilestep.recurrent.gated_delta.ring.state_ring import StateRing, check_ring, check_ring_type
from tilestep.recurrent.gated_delta.warmup import every_form, every_ring_form, plan_commit, plan_forms, plan_ring_upkeep
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


def warmup(
    weights: ExpertWeights | GatedDeltaWeights,
    top_k: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    max_tokens: int | None = None,
    expert_map: Tensor | None = None,
    shared: ExpertWeights | None = None,
    activation: str = "silu",
    router: Router | None = None,
    shared_gate: Tensor | None = None,
    conv_states: Tensor | None = None,
    states: Tensor | None = None,
    ring: StateRing | None = None,
    static_weights: bool = False,
    settled: bool = False,
    backend: str | None = None,
) -> None:
    """Compile every kernel that layers like this one can need, at up to `max_tokens` (default: any).

    For experts, pass `top_k`. That covers `fused_moe` and, with a `router`, `route` and `moe_block`. `dtype` is x's: by
    default that of float weights, and bf16 for others.

    For `GatedDeltaWeights`, pass the pools `conv_states` and `states`, whose dtypes and strides are compiled in.
    `dtype` is that of qkvz and ba: by default the conv weight's. Index tensors are taken to be int32, but
    `token_indices` may be int64 too. With a `ring` it covers that ring's functions too, for steps of one token and
    for those whose `max_query_len` is the most that the ring has room for.

    Pass the `static_weights` and, for a ring, the `settled` that the calls will pass. Nothing is run or written. The
    other operators need no warm-up beyond one call, which compiles all their variants.
    """
    if not isinstance(weights, ExpertWeights | GatedDeltaWeights):
        raise TypeError(f"weights must be an ExpertWeights or a GatedDeltaWeights, got {type(weights).__name__}")
    if max_tokens is not None:
        max_tokens = check_int("max_tokens", max_tokens, 0)
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}; expected torch.float32, torch.float16 or torch.bfloat16")
    if isinstance(weights, ExpertWeights):
        _refuse_given("GatedDeltaWeights", conv_states=conv_states, states=states, ring=ring)
        plan_layer(
            weights, top_k=top_k, dtype=dtype, max_tokens=max_tokens, expert_map=expert_map, shared=shared,
            activation=activation, router=router, shared_gate=shared_gate, static_weights=static_weights,
            backend=backend,
        )  # fmt: skip
        return
    _refuse_given(
        "ExpertWeights", top_k=top_k, expert_map=expert_map, shared=shared, router=router, shared_gate=shared_gate
    )
    if conv_states is None or states is None:
        raise ValueError("a delta-rule layer's kernels are compiled for its pools; pass conv_states and states")
    forms = every_form(weights.device, backend)
    if ring is not None:
        check_ring_type(ring)
        check_ring(ring, weights, "lines")
        forms += [form._replace(settled=settled) for form in every_ring_form(ring)]
    plan_forms(forms, weights, conv_states, states, dtype or weights.conv_weight.dtype, backend, static_weights, ring)
    plan_commit(weights, conv_states, states, backend)
    if ring is not None:
        plan_ring_upkeep(weights, conv_states, states, ring, backend)


def _refuse_given(owner: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given, but it goes only with {owner}; leave it out")
