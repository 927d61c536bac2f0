"""The arguments of the two conv operators, and what makes them valid."""

from typing import Any, NamedTuple

from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    MAX_COUNT,
    Shape,
    Unsupported,
    check_int,
    check_optional,
    check_tensor,
)
from tilestep.recurrent.common.batch import StateBatch, check_starts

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
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None

    @property
    def state(self) -> Tensor | None:
        return self.conv_states

    @property
    def batch(self) -> StateBatch:
        return StateBatch(
            num_seqs=self.query_start_loc.shape[0] - 1,
            num_tokens=self.x.shape[1],
            num_lines=None if self.conv_states is None else self.conv_states.shape[0],
            query_start_loc=self.query_start_loc,
            state_indices=self.cache_indices,
            indices_name="cache_indices",
            has_initial_state=self.has_initial_state,
            null_block_id=self.null_block_id,
            pad_slot_id=self.pad_slot_id,
        )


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
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None

    @property
    def state(self) -> Tensor:
        return self.conv_state

    @property
    def longest(self) -> int:
        """The most tokens that one sequence may bring."""
        if self.query_start_loc is not None:
            return check_int("max_query_len", self.max_query_len, 0)
        return self.x.shape[2] if self.x.dim() == 3 else 1

    @property
    def batch(self) -> StateBatch:
        rows, starts = self.x.shape[0], self.query_start_loc
        return StateBatch(
            num_seqs=rows if starts is None else starts.shape[0] - 1,
            num_tokens=rows * self.longest if starts is None else rows,
            num_lines=self.conv_state.shape[0],
            query_start_loc=starts,
            state_indices=self.conv_state_indices,
            indices_name="conv_state_indices",
            has_initial_state=self.has_initial_state,
            null_block_id=self.null_block_id,
            max_query_len=self.longest,
            num_accepted_tokens=self.num_accepted_tokens,
        )


ConvCall = Prefill | Update


def max_accepted(conv_state: Tensor, weight: Tensor) -> int:
    """The largest accepted count whose history still lies within a line of `conv_state`."""
    return conv_state.shape[2] - weight.shape[1] + 2


def wants_silu(activation: object) -> bool:
    if activation is None or activation is False:
        return False
    if activation is True or (isinstance(activation, str) and activation in ("silu", "swish")):
        return True
    raise Unsupported(f'activation is {activation!r}; expected None, False, True, "silu" or "swish"')


def check_prefill(call: Prefill) -> None:
    check_tensor("x", call.x, FLOATS, ("dim", "tokens"))
    check_starts(call.query_start_loc, call.x.device)
    _check_common(call, call.x.shape[0], "conv_states")


def check_update(call: Update) -> None:
    packed = call.query_start_loc is not None
    shapes: list[Shape] = [("tokens", "dim")] if packed else [("batch", "dim"), ("batch", "dim", "length")]
    check_tensor("x", call.x, FLOATS, *shapes)
    check_int("max_query_len", call.max_query_len, -1)
    if call.query_start_loc is not None:
        check_starts(call.query_start_loc, call.x.device)
        if call.max_query_len < 0:
            raise Unsupported(
                f"max_query_len is {call.max_query_len}; with query_start_loc, expected the longest sequence's length"
            )
    check_tensor("conv_state", call.conv_state, FLOATS, ("lines", "dim", "columns"))
    _check_common(call, call.x.shape[1], "conv_state")
    needed = call.weight.shape[1] - 2 + call.longest
    if call.num_accepted_tokens is not None and call.conv_state.shape[2] < needed:
        raise Unsupported(
            f"conv_state has {call.conv_state.shape[2]} columns; speculation over {call.longest} tokens "
            f"needs width - 2 + {call.longest} = {needed}"
        )


def _check_common(call: ConvCall, dim: int, state_name: str) -> None:
    device, state = call.x.device, call.state
    for size in call.x.shape:
        check_int("a side of x", size, 0, MAX_COUNT)
    check_tensor("weight", call.weight, FLOATS, ("dim", "width"), device=device)
    if call.weight.shape[0] != dim:
        raise Unsupported(f"weight has {call.weight.shape[0]} channels but x has {dim}; pass weight as [dim, width]")
    width = check_int("the width of weight", call.weight.shape[1], 1, MAX_WIDTH)
    check_optional("bias", call.bias, FLOATS, (dim,), device=device)
    check_optional(state_name, state, FLOATS, ("lines", dim, "columns"), device=device)
    if state is not None and state.shape[2] < width - 1:
        raise Unsupported(f"{state_name} has {state.shape[2]} columns; a width of {width} needs at least {width - 1}")
    check_optional("out", call.out, (call.x.dtype,), call.x.shape, device=device)
    call.batch.check(device)


def check_values(call: ConvCall) -> None:
    call.batch.check_values(call.x.device)
