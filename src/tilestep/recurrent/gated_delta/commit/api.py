"""The public function that ends speculation."""

from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.target import kernel_target
from tilestep.recurrent.gated_delta.arguments import check_weights_type
from tilestep.recurrent.gated_delta.commit import arguments, torch_backend
from tilestep.recurrent.gated_delta.commit.arguments import CommitCall
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


def gated_delta_commit(
    weights: GatedDeltaWeights,
    conv_states: Tensor,
    states: Tensor,
    state_indices: Tensor,
    num_accepted_tokens: Tensor,
    *,
    null_block_id: int | None = None,
    backend: str | None = None,
) -> None:
    """Keep the accepted tokens of a verify step of `gated_delta_update`, and leave speculation.

    state_indices is that step's, [sequences, columns], and sequence i keeps `num_accepted_tokens[i]` of its tokens, at
    least 1. Afterwards line `state_indices[i, 0]` of both pools is as if just those tokens had been decoded one by one.
    Call it once for a step. A verify step that follows it takes an accepted count of 1.

    A sequence is padding, and changes nothing, if the line in column 0 or that of its last accepted token is negative,
    `null_block_id` or past a pool. No other line is written.
    """
    check_weights_type(weights)
    _operator(CommitCall(
        weights=weights, conv_states=conv_states, states=states, state_indices=state_indices,
        num_accepted_tokens=num_accepted_tokens, null_block_id=null_block_id, backend=backend,
    ))  # fmt: skip


def _plan(call: CommitCall) -> Implementation:
    target = kernel_target(call.backend, call.states.device)
    if target is None:
        return torch_backend.run
    from tilestep.recurrent.gated_delta.commit.launcher import plan

    return plan(call, target)


_MUTATED = ("conv_states", "states")
_operator = Operator(
    CommitCall,
    name="gated_delta_commit",
    check=arguments.check_call,
    check_values=arguments.check_values,
    plan=_plan,
    varying=(*_MUTATED, "state_indices", "num_accepted_tokens"),
    mutated=_MUTATED,
)
