"""The public conv functions."""

import torch
from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.target import kernel_target
from tilestep.recurrent.conv import arguments, torch_backend
from tilestep.recurrent.conv.arguments import ConvCall, Prefill, Update, wants_silu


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
    return _prefill(Prefill(
        x=x, weight=weight, bias=bias, conv_states=conv_states, query_start_loc=query_start_loc,
        cache_indices=cache_indices, has_initial_state=has_initial_state, silu=wants_silu(activation),
        pad_slot_id=pad_slot_id, null_block_id=null_block_id, out=out, backend=backend,
    ))  # fmt: skip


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
    return _update(Update(
        x=x, conv_state=conv_state, weight=weight, bias=bias, silu=wants_silu(activation),
        conv_state_indices=conv_state_indices, num_accepted_tokens=num_accepted_tokens, query_start_loc=query_start_loc,
        max_query_len=max_query_len, null_block_id=null_block_id, has_initial_state=has_initial_state, out=out,
        backend=backend,
    ))  # fmt: skip


def _plan(call: ConvCall) -> Implementation:
    target = kernel_target(call.backend, call.x.device)
    if target is None:
        return torch_backend.prefill if isinstance(call, Prefill) else torch_backend.update
    if target.ascend:
        from tilestep.recurrent.conv.ascend.launcher import plan
    else:
        from tilestep.recurrent.conv.gpu.launcher import plan
    return plan(call, target)


_VARYING = ("x", "out", "query_start_loc", "has_initial_state")
_OUTPUTS = {"out": lambda call: torch.empty_like(call.x)}
_prefill = Operator(
    Prefill,
    name="causal_conv1d_fn",
    check=arguments.check_prefill,
    check_values=arguments.check_values,
    plan=_plan,
    varying=(*_VARYING, "conv_states", "cache_indices"),
    outputs=_OUTPUTS,
    mutated=("conv_states", "out"),
)
_update = Operator(
    Update,
    name="causal_conv1d_update",
    check=arguments.check_update,
    check_values=arguments.check_values,
    plan=_plan,
    varying=(*_VARYING, "conv_state", "conv_state_indices", "num_accepted_tokens", "max_query_len"),
    outputs=_OUTPUTS,
    mutated=("conv_state", "out"),
    in_place=("out", "x"),
)
