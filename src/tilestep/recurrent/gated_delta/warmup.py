"""Compiling a delta-rule layer's kernels before serving starts."""

from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import INDICES
from tilestep._runtime.operator import planning
from tilestep.recurrent.gated_delta.api import gated_delta_fn, gated_delta_update, prefill_refusal
from tilestep.recurrent.gated_delta.commit.api import gated_delta_commit
from tilestep.recurrent.gated_delta.ring.api import (
    gated_delta_ring_accept,
    gated_delta_ring_flush,
    gated_delta_ring_update,
)
from tilestep.recurrent.gated_delta.ring.state_ring import MAX_QUERY_LEN, StateRing
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


class Form(NamedTuple):
    """Which optional arguments a call has. Each form has kernels of its own, and they serve every size."""

    is_update: bool
    packed: bool  # It has query_start_loc.
    speculative: bool = False
    flagged: bool = False  # It has has_initial_state.
    rows: torch.dtype | None = None  # The dtype of token_indices.
    ring_tokens: int = 0  # If it is a step of a ring, its max_query_len.
    settled: bool = False


def every_form(device: torch.device, backend: str | None) -> list[Form]:
    rows, either = (None, *INDICES), (False, True)
    prefills = [] if prefill_refusal(backend, device) else [Form(False, True, rows=dtype) for dtype in rows]
    return prefills + [Form(True, *options) for options in product(either, either, either, rows)]


def every_ring_form(ring: StateRing) -> list[Form]:
    """The steps of one token and, if the ring has cursors, packed ones of as many as it has room for."""
    rows, most = (None, *INDICES), _most_tokens(ring)
    forms = [Form(True, False, rows=dtype, ring_tokens=1) for dtype in rows]
    packed = [] if ring.cursors is None else product((False, True), rows)
    return forms + [Form(True, True, counted, rows=dtype, ring_tokens=most) for counted, dtype in packed]


def _most_tokens(ring: StateRing) -> int:
    return min(ring.updates.shape[2] - ring.window, ring.window, MAX_QUERY_LEN)


@planning()
def plan_forms(
    forms: Iterable[Form],
    weights: GatedDeltaWeights,
    conv_states: Tensor,
    states: Tensor,
    dtype: torch.dtype,
    backend: str | None,
    static_weights: bool = False,
    ring: Any = None,
) -> None:
    """Compile for calls whose other index tensors are int32. Nothing is run."""
    heads = weights._heads

    def empty(dtype: torch.dtype | None, *shape: int) -> Any:
        return None if dtype is None else torch.empty(shape, dtype=dtype, device=weights.device)

    qkvz, ba, out = (
        empty(dtype, 1, n) for n in (heads.conv_dim + heads.value_dim, 2 * heads.num_v_heads, heads.value_dim)
    )
    starts, index, flags = empty(torch.int32, 2), empty(torch.int32, 1), empty(torch.bool, 1)
    layer = qkvz, ba, weights, conv_states, states
    for form in forms:
        common = {"state_indices": index, "token_indices": empty(form.rows, 1), "out": out, "backend": backend}
        common["query_start_loc"] = starts if form.packed else None
        accepted, resumes = index if form.speculative else None, flags if form.flagged else None
        if form.ring_tokens:
            if ring.cursors is None:
                common.update(write_positions=index, flush=empty(torch.int8, 1))
            common.update(max_query_len=form.ring_tokens, num_accepted_elsewhere=accepted, settled=form.settled)
            gated_delta_ring_update(*layer, ring, **common)
        elif form.is_update:
            gated_delta_update(
                *layer, **common, max_query_len=1, num_accepted_tokens=accepted, has_initial_state=resumes
            )
        else:
            gated_delta_fn(*layer, **common, has_initial_state=resumes, static_weights=static_weights)


@planning()
def plan_commit(weights: GatedDeltaWeights, conv_states: Tensor, states: Tensor, backend: str | None) -> None:
    """Compile `gated_delta_commit` for int32 index tensors. Nothing is run."""
    index = torch.empty(1, dtype=torch.int32, device=weights.device)
    gated_delta_commit(weights, conv_states, states, index, index, backend=backend)


@planning()
def plan_ring_upkeep(
    weights: GatedDeltaWeights, conv_states: Tensor, states: Tensor, ring: StateRing, backend: str | None
) -> None:
    """Compile `gated_delta_ring_accept` and `gated_delta_ring_flush` for int32 index tensors. Nothing is run."""
    index, starts = (torch.empty(size, dtype=torch.int32, device=weights.device) for size in (1, 2))
    positions = index if ring.cursors is None else None
    gated_delta_ring_flush(weights, states, ring, index, write_positions=positions, backend=backend)
    if ring.cursors is not None:
        accept = partial(gated_delta_ring_accept, weights, conv_states, ring, index, backend=backend)
        accept()
        for accepted in (None, index):
            accept(accepted, query_start_loc=starts, max_query_len=_most_tokens(ring))
