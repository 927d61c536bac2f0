"""The public functions of the delta rule with a ring."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.target import BackendError, kernel_target
from tilestep.recurrent.gated_delta.api import new_out
from tilestep.recurrent.gated_delta.arguments import check_weights_type
from tilestep.recurrent.gated_delta.ring import arguments, torch_backend
from tilestep.recurrent.gated_delta.ring.arguments import AcceptCall, FlushCall, UpdateCall
from tilestep.recurrent.gated_delta.ring.state_ring import StateRing, check_ring_type
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


def gated_delta_ring_update(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    conv_states: Tensor,
    states: Tensor,
    ring: StateRing,
    state_indices: Tensor,
    *,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    num_accepted_elsewhere: Tensor | None = None,
    write_positions: Tensor | None = None,
    flush: Tensor | None = None,
    token_indices: Tensor | None = None,
    null_block_id: int | None = None,
    out: Tensor | None = None,
    settled: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Decode or verify as `gated_delta_update` does, but append the tokens to `ring` and seldom write `states`.

    state_indices is [sequences], since drafts need no lines of their own, and `max_query_len` is at most 8. Call
    `gated_delta_ring_accept` after every step. Only an engine that moves the cursors itself, and never calls that,
    passes the last step's counts as `num_accepted_elsewhere`. They say where the conv's history starts.

    For a ring with no cursors, sequence i's one token goes to row `write_positions[i]`, after that many earlier ones.
    Where `flush[i]`, its state then takes in all of those rows.

    `settled` promises that no kernel which may still be running uses this call's pools, or writes its weights or
    indices. A GPU can then load a small batch's states while the kernel before the call is making qkvz and ba.
    """
    _check_types(weights, ring)
    if out is None and token_indices is not None:
        raise Unsupported("token_indices is given, but there is no out; pass the tensor whose other rows are kept")
    return _update(UpdateCall(
        updates=ring.updates, keys=ring.keys, log_decays=ring.log_decays, cursors=ring.cursors, window=ring.window,
        weights=weights, qkvz=qkvz, ba=ba, conv_states=conv_states, states=states, state_indices=state_indices,
        query_start_loc=query_start_loc, max_query_len=max_query_len, num_accepted_elsewhere=num_accepted_elsewhere,
        write_positions=write_positions, flush=flush, token_indices=token_indices, null_block_id=null_block_id, out=out,
        settled=settled, backend=backend,
    ))  # fmt: skip


def gated_delta_ring_accept(
    weights: GatedDeltaWeights,
    conv_states: Tensor,
    ring: StateRing,
    state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    *,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = None,
    backend: str | None = None,
) -> None:
    """End a step of `gated_delta_ring_update`: keep its first `num_accepted_tokens[i]` tokens, or by default all.

    The other arguments are that step's. Call this exactly once for each step.
    """
    _check_types(weights, ring)
    _accept(AcceptCall(
        updates=ring.updates, keys=ring.keys, log_decays=ring.log_decays, cursors=ring.cursors, window=ring.window,
        weights=weights, conv_states=conv_states, state_indices=state_indices, query_start_loc=query_start_loc,
        max_query_len=max_query_len, num_accepted_tokens=num_accepted_tokens, null_block_id=null_block_id,
        backend=backend,
    ))  # fmt: skip


def gated_delta_ring_flush(
    weights: GatedDeltaWeights,
    states: Tensor,
    ring: StateRing,
    state_indices: Tensor,
    *,
    write_positions: Tensor | None = None,
    null_block_id: int | None = None,
    backend: str | None = None,
) -> None:
    """Fold the accepted tokens of these lines into `states`, and empty their rings.

    `gated_delta_fn`, `gated_delta_update` or a prefix cache can then go on from the lines. For a ring with no cursors,
    `write_positions[i]` is the row that sequence i's next token would have taken.
    """
    _check_types(weights, ring)
    _flush(FlushCall(
        updates=ring.updates, keys=ring.keys, log_decays=ring.log_decays, cursors=ring.cursors, window=ring.window,
        weights=weights, states=states, state_indices=state_indices, write_positions=write_positions,
        null_block_id=null_block_id, backend=backend,
    ))  # fmt: skip


def _check_types(weights: object, ring: object) -> None:
    check_weights_type(weights)
    check_ring_type(ring)


def _plan(in_torch: Callable[[Any], None], call: Any) -> Implementation:
    if (target := kernel_target(call.backend, call.weights.device)) is None:
        return in_torch
    if target.ascend:
        raise BackendError('backend "ascend" does not serve a StateRing; use gated_delta_update, or backend="torch"')
    if target.vendor == "cuda" and int(target.arch) < 80:
        raise BackendError(f'a StateRing needs sm_80 or later, and this card is sm_{target.arch}; pass backend="torch"')
    from tilestep.recurrent.gated_delta.ring.launcher import PLANNERS  # It imports Triton.

    return PLANNERS[type(call)](call, target)


_FIXED = {"window", "weights", "max_query_len", "null_block_id", "settled", "backend"}
_update = Operator(
    UpdateCall,
    name="gated_delta_ring_update",
    check=arguments.check_update,
    check_values=arguments.check_update_values,
    plan=partial(_plan, torch_backend.update),
    varying=set(UpdateCall._fields) - _FIXED,
    outputs={"out": new_out},
    mutated=("updates", "keys", "log_decays", "conv_states", "states", "out"),
)
_accept = Operator(
    AcceptCall,
    name="gated_delta_ring_accept",
    check=arguments.check_accept,
    check_values=arguments.check_accept_values,
    plan=partial(_plan, torch_backend.accept),
    varying=set(AcceptCall._fields) - _FIXED,
    mutated=("cursors", "conv_states"),
)
_flush = Operator(
    FlushCall,
    name="gated_delta_ring_flush",
    check=arguments.check_flush,
    check_values=arguments.check_flush_values,
    plan=partial(_plan, torch_backend.flush),
    varying=set(FlushCall._fields) - _FIXED,
    mutated=("cursors", "states"),
)
