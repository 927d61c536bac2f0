"""The ring in plain PyTorch. A step rebuilds each sequence's state, and then takes its tokens one by one."""

import torch
from torch import Tensor

from tilestep.recurrent.common.batch import LiveSequence
from tilestep.recurrent.conv.arguments import max_accepted
from tilestep.recurrent.gated_delta import torch_backend
from tilestep.recurrent.gated_delta.ring.arguments import AcceptCall, FlushCall, UpdateCall
from tilestep.recurrent.gated_delta.torch_backend import decay_of, split_projections, step


def update(call: UpdateCall) -> None:
    torch_backend.run(call.plain, _RingLayer(call))


@torch.no_grad()
def accept(call: AcceptCall) -> None:
    cursors, kept = call.cursors, call.weights._width - 1
    for sequence in call.batch.live_sequences():
        start, count = _place(call, sequence, None)
        if count + sequence.length > call.window:  # The step folded the earlier tokens into the state.
            start, count = (start + count) % call.updates.shape[2], 0
        accepted = sequence.length if sequence.accepted is None else min(max(sequence.accepted, 1), sequence.length)
        cursors[sequence.line] = torch.tensor([start, count + accepted])  # type: ignore[index]
        conv_line = call.conv_states[sequence.line]
        conv_line[:, :kept] = conv_line[:, accepted - 1 : accepted - 1 + kept].clone()


@torch.no_grad()
def flush(call: FlushCall) -> None:
    for sequence in call.batch.live_sequences():
        start, count = _place(call, sequence, call.write_positions)
        if count:
            call.states[sequence.line] = _rebuild(call, sequence.line, start, count)[0]
        if call.cursors is not None:
            call.cursors[sequence.line] = 0


def _place(call: UpdateCall | AcceptCall | FlushCall, sequence: LiveSequence, positions: Tensor | None) -> list[int]:
    """Return the row of the sequence's oldest token, and the number of its tokens. Wrong values are clamped."""
    last = call.updates.shape[2] - 1
    if positions is not None:
        return [0, min(max(int(positions[sequence.number]), 0), last)]
    start, count = call.cursors[sequence.line].tolist()  # type: ignore[index]
    return [min(max(start, 0), last), min(max(count, 0), call.window)]


def _rebuild(call: UpdateCall | FlushCall, line: int, start: int, count: int) -> tuple[Tensor, Tensor]:
    """Return a line's true state in fp32, and each head's log decay since the pool's."""
    state = call.states[line].float()
    if not count:
        return state, state.new_zeros(len(state))
    rows = [(start + row) % call.updates.shape[2] for row in range(count)]
    updates, keys, totals = (pool[line][:, rows].float() for pool in (call.updates, call.keys, call.log_decays))
    if call.cursors is None:
        totals = totals.cumsum(1)
    weighed = (updates * decay_of(totals[:, -1:] - totals)[..., None]).unflatten(0, (len(keys), -1))
    return state * decay_of(totals[:, -1, None, None]) + (weighed.mT @ keys[:, None]).flatten(0, 1), totals[:, -1]


class _RingLayer(torch_backend.Layer):
    def __init__(self, call: UpdateCall) -> None:
        super().__init__(call.plain)
        self.ring_call = call

    def serve(self, sequence: LiveSequence, qkvz: Tensor, ba: Tensor, out: Tensor) -> None:
        call, line, kept = self.ring_call, sequence.line, self.conv.history
        start, count = _place(call, sequence, call.write_positions)
        state, total = _rebuild(call, line, start, count)
        if call.cursors is not None and count + sequence.length > call.window:
            call.states[line], total = state, torch.zeros_like(total)
        accepted = 1 if call.num_accepted_elsewhere is None else int(call.num_accepted_elsewhere[sequence.number])
        first = min(max(accepted, 1), max_accepted(call.conv_states, call.weights.conv_weight)) - 1
        conv_line, (x, z, b, a) = call.conv_states[line].t(), split_projections(self.heads, qkvz, ba)
        past = torch.cat([conv_line[first : first + kept], x.to(conv_line.dtype)])
        for token in range(sequence.length):
            own, row = slice(token, token + 1), (start + count + token) % call.updates.shape[2]
            window = torch.cat([past[token : token + kept].float(), x[own]])
            qk, v, beta, log_decay = (each[0] for each in self.inputs(window, b[own], a[own]))
            o, state, written = step(state, qk, v, beta, log_decay)
            out[own] = self.gated_norm(o[None], z[own])
            total = log_decay if call.cursors is None else total + log_decay
            call.updates[line, :, row], call.keys[line, :, row], call.log_decays[line, :, row] = written, qk[1], total
        conv_line[: len(past) - 1] = past[1:]
        if call.flush is not None and call.flush[sequence.number]:
            call.states[line] = _rebuild(call, line, 0, count + 1)[0]
