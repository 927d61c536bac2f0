"""The arguments of the two conv operators, and what makes them valid."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import (
    FLAGS,
    FLOATS,
    INDICES,
    INT32_MAX,
    MAX_COUNT,
    Shape,
    check_int,
    check_optional,
    check_start_values,
    check_tensor,
    refuse_values,
)

MAX_WIDTH = 8


class Prefill(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    conv_states: Tensor | None
    query_start_loc: Tensor
    cache_indices: Tensor | None
    has_initial_state: Tensor | None
    silu: bool
    pad_slot_id: int | None
    null_block_id: int | None
    out: Tensor | None
    backend: str | None

    @property
    def sequences(self) -> int:
        return self.query_start_loc.shape[0] - 1


class Update(NamedTuple):
    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    silu: bool
    conv_state_indices: Tensor | None
    num_accepted_tokens: Tensor | None
    query_start_loc: Tensor | None
    max_query_len: int
    null_block_id: int | None
    has_initial_state: Tensor | None
    out: Tensor | None
    backend: str | None

    @property
    def sequences(self) -> int:
        return self.x.shape[0] if self.query_start_loc is None else self.query_start_loc.shape[0] - 1

    @property
    def longest(self) -> int:
        """The most tokens that one sequence may bring."""
        if self.query_start_loc is not None:
            return int(self.max_query_len)
        return self.x.shape[2] if self.x.dim() == 3 else 1


def wants_silu(activation: object) -> bool:
    if activation is None or activation is False:
        return False
    if activation is True or (isinstance(activation, str) and activation in ("silu", "swish")):
        return True
    raise ValueError(f'activation is {activation!r}; expected None, False, True, "silu" or "swish"')


def padding_id(marker: int | None) -> int:
    """A padding marker as an int. Negative lines are padding anyway, so -1 stands for none."""
    return -1 if marker is None else int(marker)


def check_prefill(call: Prefill) -> None:
    check_tensor("x", call.x, FLOATS, ("dim", "tokens"))
    _check_starts(call.query_start_loc, call.x.device)
    _check_common(call, call.x.shape[0], "conv_states", call.conv_states)
    check_optional("cache_indices", call.cache_indices, INDICES, (call.sequences,), device=call.x.device)
    _check_marker("pad_slot_id", call.pad_slot_id)


def check_update(call: Update) -> None:
    packed = call.query_start_loc is not None
    shapes: list[Shape] = [("tokens", "dim")] if packed else [("batch", "dim"), ("batch", "dim", "length")]
    check_tensor("x", call.x, FLOATS, *shapes)
    device = call.x.device
    check_int("max_query_len", call.max_query_len, -1)
    if call.query_start_loc is not None:
        _check_starts(call.query_start_loc, device)
        if call.max_query_len < 0:
            raise ValueError(
                f"max_query_len is {call.max_query_len}; with query_start_loc, expected the longest sequence's length"
            )
    check_tensor("conv_state", call.conv_state, FLOATS, ("lines", "dim", "columns"))
    _check_common(call, call.x.shape[1], "conv_state", call.conv_state)
    batch, indices = call.sequences, call.conv_state_indices
    check_optional("conv_state_indices", indices, INDICES, (batch,), (batch, "columns"), device=device)
    if indices is not None and indices.dim() == 2 and indices.shape[1] == 0:
        raise ValueError(f"conv_state_indices has shape {list(indices.shape)}; expected at least one column")
    check_optional("num_accepted_tokens", call.num_accepted_tokens, INDICES, (batch,), device=device)
    needed = call.weight.shape[1] - 2 + call.longest
    if call.num_accepted_tokens is not None and call.conv_state.shape[2] < needed:
        raise ValueError(
            f"conv_state has {call.conv_state.shape[2]} columns; speculation over {call.longest} tokens "
            f"needs width - 2 + {call.longest} = {needed}"
        )


def _check_starts(starts: Tensor, device: torch.device) -> None:
    check_tensor("query_start_loc", starts, INDICES, ("sequences + 1",), device=device)
    check_int("the length of query_start_loc", starts.shape[0], 1, MAX_COUNT)


def _check_marker(name: str, marker: int | None) -> None:
    if marker is not None:
        check_int(name, marker, -INT32_MAX - 1)


def _check_common(call: Prefill | Update, dim: int, state_name: str, state: Tensor | None) -> None:
    device = call.x.device
    check_int("the longest side of x", max(call.x.shape), 0, MAX_COUNT)
    check_tensor("weight", call.weight, FLOATS, ("dim", "width"), device=device)
    if call.weight.shape[0] != dim:
        raise ValueError(f"weight has {call.weight.shape[0]} channels but x has {dim}; pass weight as [dim, width]")
    width = check_int("the width of weight", call.weight.shape[1], 1, MAX_WIDTH)
    check_optional("bias", call.bias, FLOATS, (dim,), device=device)
    check_optional(state_name, state, FLOATS, ("lines", dim, "columns"), device=device)
    if state is not None and state.shape[2] < width - 1:
        raise ValueError(f"{state_name} has {state.shape[2]} columns; a width of {width} needs at least {width - 1}")
    check_optional("has_initial_state", call.has_initial_state, FLAGS, (call.sequences,), device=device)
    check_optional("out", call.out, (call.x.dtype,), call.x.shape, device=device)
    _check_marker("null_block_id", call.null_block_id)


def sequence_lines(indices: Tensor | None, sequences: int, device: torch.device) -> Tensor:
    """Each sequence's state line, as int64."""
    if indices is None:
        return torch.arange(sequences, device=device)
    return (indices[:, 0] if indices.dim() == 2 else indices).long()


def check_prefill_values(call: Prefill) -> None:
    check_start_values(call.query_start_loc, call.x.shape[1])
    if call.conv_states is not None:
        _check_lines(call, "cache_indices", call.cache_indices, call.conv_states, call.pad_slot_id)


def check_update_values(call: Update) -> None:
    if call.query_start_loc is not None:
        check_start_values(call.query_start_loc, call.x.shape[0])
        lengths = call.query_start_loc.diff()
        expected = f"at most max_query_len = {call.max_query_len}"
        refuse_values("query_start_loc.diff()", lengths, lengths > call.max_query_len, expected)
    _check_lines(call, "conv_state_indices", call.conv_state_indices, call.conv_state, None)


def _check_lines(call: Prefill | Update, name: str, indices: Tensor | None, state: Tensor, pad: int | None) -> None:
    lines = sequence_lines(indices, call.sequences, state.device)
    live = (lines >= 0) & (lines != padding_id(pad)) & (lines != padding_id(call.null_block_id))
    refuse_values(name, lines, live & (lines >= state.shape[0]), f"a line below {state.shape[0]}, or padding")
    if call.query_start_loc is not None:
        live &= call.query_start_loc.diff() > 0
    _, owner, uses = torch.where(live, lines, -1).unique(return_inverse=True, return_counts=True)
    refuse_values(name, lines, live & (uses[owner] > 1), "a line that no other sequence uses")
