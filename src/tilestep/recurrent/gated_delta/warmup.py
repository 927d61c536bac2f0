"""Compiling a delta-rule layer's kernels before serving starts."""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import INDICES
from tilestep.recurrent.gated_delta.api import delta_operator, prefill_refusal
from tilestep.recurrent.gated_delta.arguments import DeltaCall
from tilestep.recurrent.gated_delta.commit.api import commit_operator
from tilestep.recurrent.gated_delta.commit.arguments import CommitCall
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


class Form(NamedTuple):
    """Which optional arguments a call has. Each form has kernels of its own, and they serve every size."""

    is_update: bool
    packed: bool  # It has query_start_loc.
    speculative: bool = False
    flagged: bool = False  # It has has_initial_state.
    rows: torch.dtype | None = None  # The dtype of token_indices.


def every_form(device: torch.device, backend: str | None) -> list[Form]:
    rows, either = (None, *INDICES), (False, True)
    prefills = [] if prefill_refusal(backend, device) else [Form(False, True, rows=dtype) for dtype in rows]
    return prefills + [Form(True, *options) for options in product(either, either, either, rows)]


def plan_forms(
    forms: Iterable[Form],
    weights: GatedDeltaWeights,
    conv_states: Tensor,
    states: Tensor,
    dtype: torch.dtype,
    backend: str | None,
    static_weights: bool = False,
) -> None:
    """Compile for calls whose other index tensors are int32. Nothing is run."""
    heads = weights._heads

    def empty(dtype: torch.dtype | None, *shape: int) -> Tensor | None:
        return None if dtype is None else torch.empty(shape, dtype=dtype, device=weights.device)

    qkvz, ba, out = (
        empty(dtype, 1, n) for n in (heads.conv_dim + heads.value_dim, 2 * heads.num_v_heads, heads.value_dim)
    )
    starts, index, flags = empty(torch.int32, 2), empty(torch.int32, 1), empty(torch.bool, 1)
    for form in forms:
        batch = (
            starts if form.packed else None, index, flags if form.flagged else None, None, None,
            index if form.speculative else None, empty(form.rows, 1),
        )  # fmt: skip
        call = (weights, qkvz, ba, conv_states, states, *batch, form.is_update, 1, None, out, backend, static_weights)
        delta_operator.find_plan(DeltaCall._make(call))


def plan_commit(weights: GatedDeltaWeights, conv_states: Tensor, states: Tensor, backend: str | None) -> None:
    """Compile `gated_delta_commit` for int32 index tensors. Nothing is run."""
    index = torch.empty(1, dtype=torch.int32, device=weights.device)
    commit_operator.find_plan(CommitCall(weights, conv_states, states, index, index, None, backend))
