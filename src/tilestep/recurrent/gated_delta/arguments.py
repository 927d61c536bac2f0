"""The arguments of the two delta-rule operators, and what makes them valid."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    INDICES,
    MAX_COUNT,
    Unsupported,
    UnsupportedType,
    check_flag,
    check_int,
    check_optional,
    check_tensor,
    refuse_repeats,
    refuse_values,
)
from tilestep._core.sizes import at_most
from tilestep.recurrent.common.batch import StateBatch, check_starts
from tilestep.recurrent.conv.arguments import max_accepted
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights

CHECKPOINT_ALIGNMENT = 64  # Every back end's chunks divide this, so a checkpoint at a multiple of it cuts none.
# Below this, a token's decay is zero to fp32. The floor keeps sums of log decays small enough to subtract exactly.
MIN_LOG_DECAY = -60.0


class DeltaCall(NamedTuple):
    weights: GatedDeltaWeights
    qkvz: Tensor
    ba: Tensor
    conv_states: Tensor
    states: Tensor
    query_start_loc: Tensor | None
    state_indices: Tensor
    has_initial_state: Tensor | None
    token_indices: Tensor | None
    null_block_id: int | None
    out: Any  # A tensor, or None until the operator allocates it.
    backend: str | None
    is_update: bool
    # Only a prefill has the next three, and only an update has the last two.
    checkpoint_offsets: Tensor | None = None
    checkpoint_indices: Tensor | None = None
    static_weights: bool = False
    num_accepted_tokens: Tensor | None = None
    max_query_len: int = -1

    @property
    def num_tokens(self) -> int:
        return (self.qkvz if self.token_indices is None else self.token_indices).shape[0]

    @property
    def longest(self) -> int:
        """The most tokens that one sequence of an update may bring."""
        return 1 if self.query_start_loc is None else self.max_query_len

    @property
    def batch(self) -> StateBatch:
        starts = self.query_start_loc
        return StateBatch(
            num_seqs=self.num_tokens if starts is None else starts.shape[0] - 1,
            num_tokens=self.num_tokens,
            num_lines=at_most(self.states.shape[0], self.conv_states.shape[0]),
            query_start_loc=starts,
            state_indices=self.state_indices,
            has_initial_state=self.has_initial_state,
            null_block_id=self.null_block_id,
            max_query_len=self.longest if self.is_update else None,
            num_accepted_tokens=self.num_accepted_tokens,
        )


def check_weights_type(weights: object) -> None:
    if not isinstance(weights, GatedDeltaWeights):
        raise UnsupportedType(f"weights must be a GatedDeltaWeights, got {type(weights).__name__}")


def check_pools(weights: GatedDeltaWeights, conv_states: Tensor, states: Tensor) -> None:
    heads, device, width = weights._heads, weights.device, weights._width
    check_tensor("conv_states", conv_states, FLOATS, ("lines", heads.conv_dim, "columns"), device=device)
    if (columns := conv_states.shape[2]) < width - 1:
        raise Unsupported(f"conv_states has {columns} columns; a width of {width} needs at least {width - 1}")
    state = ("lines", heads.num_v_heads, heads.head_v_dim, heads.head_k_dim)
    check_tensor("states", states, FLOATS, state, device=device)


def check_call(call: DeltaCall) -> None:
    call.weights._check()
    check_flag("static_weights", call.static_weights)
    heads, device = call.weights._heads, call.weights.device
    check_tensor("qkvz", call.qkvz, FLOATS, ("tokens", heads.conv_dim + heads.value_dim), device=device)
    rows = check_int("the number of tokens", call.qkvz.shape[0], 0, MAX_COUNT)
    check_tensor("ba", call.ba, FLOATS, (rows, 2 * heads.num_v_heads), device=device)
    check_optional("out", call.out, (call.qkvz.dtype,), (rows, heads.value_dim), device=device)
    check_pools(call.weights, call.conv_states, call.states)
    check_optional("token_indices", call.token_indices, INDICES, ("tokens",), device=device)
    check_int("the length of token_indices", call.num_tokens, 0, MAX_COUNT)
    if call.query_start_loc is not None or not call.is_update:
        check_starts(call.query_start_loc, device)  # type: ignore[arg-type]
    if call.state_indices is None:
        raise UnsupportedType("state_indices must be a tensor, got NoneType")
    (_check_update if call.is_update else _check_prefill)(call, device)


def _check_prefill(call: DeltaCall, device: torch.device) -> None:
    call.batch.check(device)
    if (call.checkpoint_offsets is None) != (call.checkpoint_indices is None):
        raise Unsupported("only one of checkpoint_offsets and checkpoint_indices is given; pass both or neither")
    for name in ("checkpoint_offsets", "checkpoint_indices"):
        check_optional(name, getattr(call, name), INDICES, (call.batch.num_seqs,), device=device)


def _check_update(call: DeltaCall, device: torch.device) -> None:
    if check_int("max_query_len", call.max_query_len, -1) < 0 and call.query_start_loc is not None:
        raise Unsupported("max_query_len is -1; with query_start_loc, expected the longest sequence's length")
    call.batch.check(device)
    if call.num_accepted_tokens is None:
        return
    if (columns := call.batch.num_columns) < call.longest:
        raise Unsupported(
            f"state_indices has {columns} columns; speculation over {call.longest} tokens needs one for each"
        )
    if max_accepted(call.conv_states, call.weights.conv_weight) < call.longest:
        raise Unsupported(
            f"conv_states has {call.conv_states.shape[2]} columns; speculation over {call.longest} tokens "
            f"needs width - 2 + {call.longest} = {call.weights._width - 2 + call.longest}"
        )


def check_values(call: DeltaCall) -> None:
    batch, rows = call.batch, call.qkvz.shape[0]
    batch.check_values(call.qkvz.device)
    if (tokens := call.token_indices) is not None:
        refuse_values("token_indices", tokens, tokens >= rows, f"a row below {rows}, or padding")
        refuse_repeats("token_indices", tokens, tokens >= 0, "a row that no other token uses")
    written = {"state_indices": call.state_indices}
    if call.num_accepted_tokens is None and call.state_indices.dim() == 2:
        written["state_indices"] = call.state_indices[:, 0]
    if (offsets := call.checkpoint_offsets) is not None and call.checkpoint_indices is not None:
        written["checkpoint_indices"] = torch.where(offsets > 0, call.checkpoint_indices, -1)
    has_tokens = call.query_start_loc is None or call.query_start_loc.diff() > 0
    taken = call.state_indices.new_empty(0)
    for name, lines in written.items():
        used = (batch.is_real(lines).movedim(0, -1) & has_tokens).movedim(-1, 0)
        refuse_values(name, lines, used & (lines >= batch.num_lines), f"a line below {batch.num_lines}, or padding")  # type: ignore[operator]
        expected = "a line that nothing else in the call uses"
        refuse_values(name, lines, used & torch.isin(lines, taken), expected)
        refuse_repeats(name, lines, used, expected)
        taken = lines[used]
