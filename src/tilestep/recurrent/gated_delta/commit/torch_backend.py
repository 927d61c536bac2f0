"""`gated_delta_commit` in plain PyTorch."""

import torch

from tilestep.recurrent.conv.arguments import max_accepted
from tilestep.recurrent.gated_delta.commit.arguments import CommitCall


@torch.no_grad()
def run(call: CommitCall) -> None:
    batch, kept = call.batch, call.weights._width - 1
    lines = call.state_indices.reshape(batch.num_seqs, batch.num_columns).tolist()
    most = max_accepted(call.conv_states, call.weights.conv_weight)
    for sequence in batch.live_sequences():
        accepted = min(max(sequence.accepted or 1, 1), batch.num_columns)
        source = lines[sequence.number][accepted - 1]
        if accepted > 1 and batch.is_line(source):
            first, conv_line = min(accepted, most) - 1, call.conv_states[sequence.line]
            conv_line[:, :kept] = conv_line[:, first : first + kept].clone()
            call.states[sequence.line] = call.states[source]
