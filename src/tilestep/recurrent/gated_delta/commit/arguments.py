"""The arguments of `gated_delta_commit`, and what makes them valid."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import INDICES, MAX_COUNT, check_int, check_tensor, refuse_repeats, refuse_values
from tilestep._core.sizes import at_most
from tilestep.recurrent.common.batch import StateBatch
from tilestep.recurrent.conv.arguments import max_accepted
from tilestep.recurrent.gated_delta.arguments import check_pools
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


class CommitCall(NamedTuple):
    weights: GatedDeltaWeights
    conv_states: Tensor
    states: Tensor
    state_indices: Tensor
    num_accepted_tokens: Tensor
    null_block_id: int | None
    backend: str | None

    @property
    def batch(self) -> StateBatch:
        """The sequences, described as an update's with one token each."""
        count = self.state_indices.shape[0]
        return StateBatch(
            num_seqs=count,
            num_tokens=count,
            num_lines=at_most(self.states.shape[0], self.conv_states.shape[0]),
            state_indices=self.state_indices,
            null_block_id=self.null_block_id,
            max_query_len=1,
            num_accepted_tokens=self.num_accepted_tokens,
        )


def check_call(call: CommitCall) -> None:
    call.weights._check()
    device = call.weights.device
    check_pools(call.weights, call.conv_states, call.states)
    check_tensor("state_indices", call.state_indices, INDICES, ("sequences",), ("sequences", "columns"), device=device)
    count = check_int("the length of state_indices", call.state_indices.shape[0], 0, MAX_COUNT)
    check_tensor("num_accepted_tokens", call.num_accepted_tokens, INDICES, (count,), device=device)
    call.batch.check(device)


def check_values(call: CommitCall) -> None:
    batch, accepted = call.batch, call.num_accepted_tokens.long()
    batch.check_values(call.weights.device)
    lines = call.state_indices.reshape(batch.num_seqs, batch.num_columns).long()
    live = batch.is_real(lines[:, 0])
    most = min(batch.num_columns, max_accepted(call.conv_states, call.weights.conv_weight))
    refuse_values("num_accepted_tokens", accepted, live & ((accepted < 1) | (accepted > most)), f"1 to {most}")
    columns = torch.arange(batch.num_columns, device=lines.device)
    used = live[:, None] & ((columns == 0) | (columns == accepted[:, None] - 1))
    missing = ~batch.is_real(lines) | (lines >= batch.num_lines)  # type: ignore[operator]
    refuse_values("state_indices", lines, used & missing, "the line that holds the last accepted token's state")
    refuse_repeats("state_indices", lines, used, "a line that nothing else in the call uses")
