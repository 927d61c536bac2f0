"""Compiling a delta-rule layer's kernels before serving starts."""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import INDICES
from tilestep._runtime.operator import planning
from tilestep.recurrent.gated_delta.api import gated_delta_fn, gated_delta_update, prefill_refusal
from tilestep.recurrent.gated_delta.commit.api import gated_delta_commit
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


@planning()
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

    def empty(dtype: torch.dtype | None, *shape: int) -> Any:
        return None if dtype is None else torch.empty(shape, dtype=dtype, device=weights.device)

    qkvz, ba, out = (
        empty(dtype, 1, n) for n in (heads.conv_dim + heads.value_dim, 2 * heads.num_v_heads, heads.value_dim)
    )
    starts, index, flags = empty(torch.int32, 2), empty(torch.int32, 1), empty(torch.bool, 1)
    layer = qkvz, ba, weights, conv_states, states
    for form in forms:
        common = {"state_indices": index, "token_indices": empty(form.rows, 1), "out": out, "backend": backend}
        common.update(
            query_start_loc=starts if form.packed else None, has_initial_state=flags if form.flagged else None
        )
        if form.is_update:
            gated_delta_update(
                *layer, **common, max_query_len=1, num_accepted_tokens=index if form.speculative else None
            )
        else:
            gated_delta_fn(*layer, **common, static_weights=static_weights)


@planning()
def plan_commit(weights: GatedDeltaWeights, conv_states: Tensor, states: Tensor, backend: str | None) -> None:
    """Compile `gated_delta_commit` for int32 index tensors. Nothing is run."""
    index = torch.empty(1, dtype=torch.int32, device=weights.device)
    gated_delta_commit(weights, conv_states, states, index, index, backend=backend)
