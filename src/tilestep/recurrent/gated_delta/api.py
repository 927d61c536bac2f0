"""The public delta-rule functions."""

from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.target import BackendError, kernel_target
from tilestep.recurrent.gated_delta import arguments, torch_backend
from tilestep.recurrent.gated_delta.arguments import DeltaCall
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


def gated_delta_fn(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    conv_states: Tensor,
    states: Tensor,
    query_start_loc: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None = None,
    *,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    token_indices: Tensor | None = None,
    null_block_id: int | None = None,
    out: Tensor | None = None,
    static_weights: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Run packed sequences of any lengths through the conv, the gated delta rule and the gated norm.

    qkvz is [tokens, 2 Hk K + 2 Hv V] and ba is [tokens, 2 Hv]; sequence i is rows `query_start_loc[i:i + 2]`. It uses
    line `state_indices[i]` of conv_states, [lines, 2 Hk K + Hv V, width - 1 or more], and of states, [lines, Hv, V, K].
    It starts from them where `has_initial_state[i]`, and from zeros otherwise (the default). Both are updated in place.

    Both states as they stand after `checkpoint_offsets[i]` tokens are also stored in line
    `checkpoint_indices[i]`. With `token_indices`, packed token t is row `token_indices[t]` of qkvz, ba and out, and no
    other row is read or written.

    A sequence whose line is negative, `null_block_id` or past a pool gets zeros and changes no state. Tokens outside
    every sequence get zeros. Returns [tokens, Hv V] in qkvz's dtype.

    `static_weights` promises that no kernel which may still be running writes `weights`. On a GPU the call can then
    start while the kernel before it ends.
    """
    return _run(DeltaCall(
        qkvz=qkvz, ba=ba, weights=weights, conv_states=conv_states, states=states, query_start_loc=query_start_loc,
        state_indices=state_indices, has_initial_state=has_initial_state, checkpoint_offsets=checkpoint_offsets,
        checkpoint_indices=checkpoint_indices, token_indices=token_indices, null_block_id=null_block_id, out=out,
        static_weights=static_weights, backend=backend, is_update=False,
    ))  # fmt: skip


def gated_delta_update(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    conv_states: Tensor,
    states: Tensor,
    state_indices: Tensor,
    *,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    num_accepted_tokens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    token_indices: Tensor | None = None,
    null_block_id: int | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Advance each sequence by one token or, with `query_start_loc`, by up to `max_query_len`.

    The tensors and the padding are those of `gated_delta_fn`, but `has_initial_state=None` means all true.

    For speculation, state_indices is [sequences, at least max_query_len]. With `num_accepted_tokens[i] = a`, sequence i
    starts from the state in column a - 1's line, and its state after token j goes to column j's line. The conv uses
    column 0's line, as `causal_conv1d_update` does. Call `gated_delta_commit` before anything but another such step
    reads those lines.
    """
    return _run(DeltaCall(
        qkvz=qkvz, ba=ba, weights=weights, conv_states=conv_states, states=states, state_indices=state_indices,
        query_start_loc=query_start_loc, max_query_len=max_query_len, num_accepted_tokens=num_accepted_tokens,
        has_initial_state=has_initial_state, token_indices=token_indices, null_block_id=null_block_id, out=out,
        backend=backend, is_update=True,
    ))  # fmt: skip


def _run(call: DeltaCall) -> Tensor:
    arguments.check_weights_type(call.weights)
    if call.out is None and call.token_indices is not None:
        raise Unsupported("token_indices is given, but there is no out; pass the tensor whose other rows are kept")
    return _operator(call)


def new_out(call: Any) -> Tensor:
    return call.qkvz.new_empty((call.qkvz.size(0), call.weights._heads.value_dim))


def prefill_refusal(backend: str | None, device: torch.device) -> str | None:
    """Why `gated_delta_fn` cannot run here, if it cannot."""
    target = kernel_target(backend, device)
    if target is not None and target.ascend:
        return 'backend "ascend" does not serve gated_delta_fn, only gated_delta_update'
    if target is not None and target.vendor == "cuda" and int(target.arch) < 80:
        return f"gated_delta_fn needs sm_80 or later, and this card is sm_{target.arch}"
    return None


def _plan(call: DeltaCall) -> Implementation:
    if not call.is_update and (reason := prefill_refusal(call.backend, call.qkvz.device)):
        raise BackendError(f'{reason}; pass backend="torch"')
    target = kernel_target(call.backend, call.qkvz.device)
    if target is None:
        return torch_backend.run
    if target.ascend:
        from tilestep.recurrent.gated_delta.ascend.launcher import plan
    else:
        from tilestep.recurrent.gated_delta.gpu.launcher import plan
    return plan(call, target)


_operator = Operator(
    DeltaCall,
    name="gated_delta",
    check=arguments.check_call,
    check_values=arguments.check_values,
    plan=_plan,
    varying=set(DeltaCall._fields) - {"weights", "is_update", "null_block_id", "backend", "static_weights"},
    outputs={"out": new_out},
    mutated=("conv_states", "states", "out"),
)
