"""The arguments of the ring's three operators, and what makes them valid."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import (
    FLAGS,
    FLOATS,
    INDICES,
    MAX_COUNT,
    Unsupported,
    check_flag,
    check_int,
    check_optional,
    check_tensor,
    refuse_values,
)
from tilestep._core.sizes import at_most
from tilestep.recurrent.common.batch import StateBatch, check_starts
from tilestep.recurrent.conv.arguments import max_accepted
from tilestep.recurrent.gated_delta import arguments
from tilestep.recurrent.gated_delta.arguments import DeltaCall
from tilestep.recurrent.gated_delta.ring.state_ring import MAX_QUERY_LEN, StateRing, check_ring, check_states
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


class UpdateCall(NamedTuple):
    updates: Tensor  # Each call begins with the fields of its `StateRing`.
    keys: Tensor
    log_decays: Tensor
    cursors: Tensor | None
    window: int
    weights: GatedDeltaWeights
    qkvz: Tensor
    ba: Tensor
    conv_states: Tensor
    states: Tensor
    state_indices: Tensor
    query_start_loc: Tensor | None
    max_query_len: int
    num_accepted_elsewhere: Tensor | None
    write_positions: Tensor | None
    flush: Tensor | None
    token_indices: Tensor | None
    null_block_id: int | None
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None
    settled: bool = False

    @property
    def plain(self) -> DeltaCall:
        """The same step with no ring and no drafts."""
        shared = {name: getattr(self, name) for name in self._fields if name in DeltaCall._fields}
        return DeltaCall(**shared, num_accepted_tokens=None, has_initial_state=None, is_update=True)


class AcceptCall(NamedTuple):
    updates: Tensor
    keys: Tensor
    log_decays: Tensor
    cursors: Tensor | None
    window: int
    weights: GatedDeltaWeights
    conv_states: Tensor
    state_indices: Tensor
    query_start_loc: Tensor | None
    max_query_len: int
    num_accepted_tokens: Tensor | None
    null_block_id: int | None
    backend: str | None

    @property
    def batch(self) -> StateBatch:
        return StateBatch(
            num_seqs=self.state_indices.shape[0],
            num_tokens=MAX_COUNT,
            num_lines=at_most(self.updates.shape[0], self.conv_states.shape[0]),
            state_indices=self.state_indices,
            null_block_id=self.null_block_id,
            query_start_loc=self.query_start_loc,
            max_query_len=1 if self.query_start_loc is None else self.max_query_len,
            num_accepted_tokens=self.num_accepted_tokens,
        )


class FlushCall(NamedTuple):
    updates: Tensor
    keys: Tensor
    log_decays: Tensor
    cursors: Tensor | None
    window: int
    weights: GatedDeltaWeights
    states: Tensor
    state_indices: Tensor
    write_positions: Tensor | None
    null_block_id: int | None
    backend: str | None

    @property
    def batch(self) -> StateBatch:
        count = self.state_indices.shape[0]
        return StateBatch(count, count, self.states.shape[0], self.state_indices, self.null_block_id, max_query_len=1)


def ring_of(call: UpdateCall | AcceptCall | FlushCall) -> StateRing:
    return StateRing(call.updates, call.keys, call.log_decays, call.cursors, call.window)


def check_update(call: UpdateCall) -> None:
    plain, device = call.plain, call.weights.device
    arguments.check_call(plain)
    check_flag("settled", call.settled)
    check_ring(ring_of(call), call.weights, call.states.shape[0])
    count = _check_lines(call)
    check_optional("num_accepted_elsewhere", call.num_accepted_elsewhere, INDICES, (count,), device=device)
    _check_schedule(call, count, write_positions=INDICES, flush=FLAGS)
    if call.cursors is None and (call.query_start_loc is not None or call.num_accepted_elsewhere is not None):
        raise Unsupported("the ring has no cursors, so it takes one token for each sequence and no drafts")
    _check_room(call)


def _check_room(call: UpdateCall | AcceptCall) -> None:
    """Require that the ring and the conv's pool hold the step's longest sequence."""
    longest = 1 if call.query_start_loc is None else call.max_query_len
    check_int("max_query_len", longest, 1, min(MAX_QUERY_LEN, call.window))
    if call.cursors is not None and (rows := call.updates.shape[2]) < call.window + longest:
        raise Unsupported(f"the ring has {rows} rows; steps of {longest} tokens need {call.window + longest}")
    if max_accepted(call.conv_states, call.weights.conv_weight) < longest:
        raise Unsupported(
            f"conv_states has {call.conv_states.shape[2]} columns; steps of {longest} tokens "
            f"need width - 2 + {longest} = {call.weights._width - 2 + longest}"
        )


def check_accept(call: AcceptCall) -> None:
    call.weights._check()
    device = call.weights.device
    check_tensor(
        "conv_states", call.conv_states, FLOATS, ("lines", call.weights._heads.conv_dim, "columns"), device=device
    )
    check_ring(ring_of(call), call.weights, "lines")
    if call.cursors is None:
        raise Unsupported("the ring has no cursors to move; its steps take write_positions and flush instead")
    count = _check_lines(call)
    if call.query_start_loc is not None:
        check_starts(call.query_start_loc, device)
        check_tensor("query_start_loc", call.query_start_loc, INDICES, (count + 1,))
    elif call.num_accepted_tokens is not None:
        raise Unsupported("num_accepted_tokens is given, but there is no query_start_loc; pass the step's")
    _check_room(call)
    call.batch.check(device)


def check_flush(call: FlushCall) -> None:
    call.weights._check()
    check_states(call.weights, call.states)
    check_ring(ring_of(call), call.weights, call.states.shape[0])
    _check_schedule(call, _check_lines(call), write_positions=INDICES)
    call.batch.check(call.weights.device)


def _check_lines(call: UpdateCall | AcceptCall | FlushCall) -> int:
    """Require one line for each sequence, and return their number."""
    check_tensor("state_indices", call.state_indices, INDICES, ("sequences",), device=call.weights.device)
    return check_int("the length of state_indices", call.state_indices.shape[0], 0, MAX_COUNT)


def _check_schedule(call: UpdateCall | FlushCall, count: int, **dtypes: Any) -> None:
    for name, allowed in dtypes.items():
        given = getattr(call, name)
        if (given is None) == (call.cursors is None):
            need = "is missing, and the ring has no cursors" if given is None else "is given, but the ring has cursors"
            raise Unsupported(f"{name} {need}; a ring follows either its cursors or the caller's schedule")
        check_optional(name, given, allowed, (count,), device=call.weights.device)


def check_update_values(call: UpdateCall) -> None:
    arguments.check_values(call.plain)
    live = _check_places(call, call.plain.batch, call.write_positions)
    if (rows := call.token_indices) is not None and len(rows):  # `gated_delta_ring_accept` cannot see such padding.
        starts = (
            torch.arange(len(live) + 1, device=live.device) if call.query_start_loc is None else call.query_start_loc
        )
        has_no_row = live & (starts.diff() > 0) & (rows[starts[:-1].clamp(0, len(rows) - 1)] < 0)
        refuse_values("state_indices", call.state_indices, has_no_row, "padding, since that sequence's first row is")
    if call.write_positions is not None and call.flush is not None:
        full = live & (call.write_positions == call.updates.shape[2] - 1) & (call.flush == 0)
        refuse_values("flush", call.flush, full, "true, since the token takes the ring's last row")


def check_accept_values(call: AcceptCall) -> None:
    call.batch.check_values(call.weights.device)
    live = _check_places(call, call.batch, None)
    if (accepted := call.num_accepted_tokens) is not None and call.query_start_loc is not None:
        lengths = call.query_start_loc.diff()
        wrong = live & (lengths > 0) & ((accepted < 1) | (accepted > lengths))
        refuse_values("num_accepted_tokens", accepted, wrong, "1 to the sequence's number of tokens")


def check_flush_values(call: FlushCall) -> None:
    call.batch.check_values(call.weights.device)
    _check_places(call, call.batch, call.write_positions)


def _check_places(call: UpdateCall | AcceptCall | FlushCall, batch: StateBatch, positions: Tensor | None) -> Tensor:
    """Refuse a cursor or a position outside the ring, and return which sequences have a line."""
    live, rows = batch.is_real(call.state_indices), call.updates.shape[2]
    if positions is not None:
        refuse_values("write_positions", positions, live & ((positions < 0) | (positions >= rows)), f"0 to {rows - 1}")
    if (cursors := call.cursors) is not None:
        used = torch.isin(torch.arange(len(cursors), device=live.device), call.state_indices[live])[:, None]
        wrong = used & ((cursors < 0) | (cursors > cursors.new_tensor([rows - 1, call.window])))
        refuse_values("ring.cursors", cursors, wrong, f"a start below {rows} and a count of at most {call.window}")
    return live
