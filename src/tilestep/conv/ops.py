"""The public conv functions."""

import torch
from torch import Tensor

from tilestep._core.operator import Operator, Run, register, run_program
from tilestep._core.target import kernel_target
from tilestep.conv import calls, pytorch
from tilestep.conv.calls import Prefill, Update, wants_silu


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor | None,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | bool | None = "silu",
    pad_slot_id: int | None = -1,
    null_block_id: int | None = None,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Convolve packed sequences, and leave each one's last inputs in its state line.

    x is [dim, tokens], fastest with `x.stride(0) == 1`; sequence i is columns `query_start_loc[i:i + 2]`.
    weight is [dim, width], bias [dim], and conv_states [lines, dim, at least width - 1] or None.
    Sequence i uses line `cache_indices[i]` (default i). It starts from that line's first width - 1 columns where
    `has_initial_state[i]`, and from zeros otherwise (the default). Those columns are updated in place.

    A sequence whose line is negative, `pad_slot_id`, `null_block_id` or past the pool gets zeros and changes no
    state. Columns outside every sequence are zero. Returns [dim, tokens] in x's dtype and memory order.
    """
    call = Prefill(
        x,
        weight,
        bias,
        conv_states,
        query_start_loc,
        cache_indices,
        has_initial_state,
        wants_silu(activation),
        pad_slot_id,
        null_block_id,
        out,
        backend,
    )
    if torch.compiler.is_compiling():
        out = _like_x(call) if out is None else out
        _prefill_op(*tuple(call)[:-2], out, backend)
        return out
    return _prefill(call)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | bool | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = None,
    *,
    has_initial_state: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Advance each sequence by a few tokens.

    x is [batch, dim], [batch, dim, length], or [tokens, dim] with `query_start_loc` and `max_query_len`.
    Line `conv_state_indices[i]` (default i) of conv_state, [lines, dim, columns], is updated in place; it is read
    as zeros where `has_initial_state[i]` is false. With `num_accepted_tokens[i] = a`, the history starts at column
    a - 1, and the line keeps every new token so that the next call can reject some.

    A sequence whose line is negative, `null_block_id` or past the pool gets zeros and changes no state.
    Returns a new tensor like x; `out=x` works in place.
    """
    call = Update(
        x,
        conv_state,
        weight,
        bias,
        wants_silu(activation),
        conv_state_indices,
        num_accepted_tokens,
        query_start_loc,
        max_query_len,
        null_block_id,
        has_initial_state,
        out,
        backend,
    )
    if torch.compiler.is_compiling():
        out = _like_x(call) if out is None else out
        _update_op(*tuple(call)[:-2], out, backend)
        return out
    return _update(call)


def _like_x(call: Prefill | Update) -> Tensor:
    return torch.empty_like(call.x)


def _prepare(call: Prefill | Update, out: Tensor) -> Run:
    target = kernel_target(call.backend, call.x.device)
    if target is None:
        return pytorch.prefill if isinstance(call, Prefill) else pytorch.update
    if target.ascend:
        from tilestep.conv.launchers_ascend import plan
    else:
        from tilestep.conv.launchers import plan
    return run_program(plan(call, out, target))


_prefill = Operator(calls.check_prefill, calls.check_prefill_values, _like_x, _prepare, ("out", "conv_states"))
_update = Operator(
    calls.check_update, calls.check_update_values, _like_x, _prepare, ("out", "conv_state"), ("out", "x")
)

_prefill_op = register(
    "causal_conv1d_fn",
    "Tensor x, Tensor weight, Tensor? bias, Tensor(a!)? conv_states, Tensor query_start_loc, Tensor? cache_indices, "
    "Tensor? has_initial_state, bool silu, int? pad_slot_id, int? null_block_id, Tensor(b!) out, str? backend",
    lambda *arguments: _prefill(Prefill(*arguments)),
)
_update_op = register(
    "causal_conv1d_update",
    "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, bool silu, Tensor? conv_state_indices, "
    "Tensor? num_accepted_tokens, Tensor? query_start_loc, SymInt max_query_len, int? null_block_id, "
    "Tensor? has_initial_state, Tensor(b!) out, str? backend",
    lambda *arguments: _update(Update(*arguments)),
)
