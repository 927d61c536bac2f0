"""The pools that hold each line's latest tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, Unsupported, UnsupportedType, check_int, check_optional, check_tensor
from tilestep.recurrent.gated_delta.arguments import check_weights_type
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights

MAX_WINDOW = 32
MAX_QUERY_LEN = 8


class StateRing(NamedTuple):
    """The tokens that each line of a pool of states has yet to take in. This is the layout of vLLM's ReplaySSM.

    With `cursors[line] = (start, n)`, the line's tokens are rows `start` to `start + n - 1`, modulo the number of rows.
    Row j has what the token wrote, u_j, its unit key k_j, and G_j, the sum of the log decays up to it. If the pool
    holds S, the line's true state is exp(G_last) S + the sum of exp(G_last - G_j) u_j k_j^T.

    A ring with no cursors follows the caller's schedule. Its tokens start at row 0, and each has its own log decay in
    place of the sum.
    """

    updates: Tensor  # [lines, Hv, rows, V]
    keys: Tensor  # [lines, Hk, rows, K]
    log_decays: Tensor  # [lines, Hv, rows], fp32
    cursors: Tensor | None  # [lines, 2], int32
    window: int = 16  # The most tokens that a line with cursors keeps from one step to the next.

    @classmethod
    def empty(cls, weights: GatedDeltaWeights, states: Tensor, drafts: int = 0, window: int = 16) -> "StateRing":
        """Allocate an empty ring for each line of `states`, for steps of a token and up to `drafts` more."""
        check_weights_type(weights)
        heads = weights._heads
        check_states(weights, states)
        window = check_int("window", window, 1, MAX_WINDOW)
        rows = window + 1 + check_int("drafts", drafts, 0, min(window, MAX_QUERY_LEN) - 1)
        return cls(
            updates=states.new_empty(len(states), heads.num_v_heads, rows, heads.head_v_dim),
            keys=states.new_empty(len(states), heads.num_k_heads, rows, heads.head_k_dim),
            log_decays=states.new_empty(len(states), heads.num_v_heads, rows, dtype=torch.float32),
            cursors=states.new_zeros(len(states), 2, dtype=torch.int32),
            window=window,
        )


def check_ring_type(ring: object) -> None:
    if not isinstance(ring, StateRing):
        raise UnsupportedType(f"ring must be a StateRing, got {type(ring).__name__}")


def check_states(weights: GatedDeltaWeights, states: Tensor) -> None:
    heads = weights._heads
    shape = ("lines", heads.num_v_heads, heads.head_v_dim, heads.head_k_dim)
    check_tensor("states", states, FLOATS, shape, device=weights.device)


def check_ring(ring: StateRing, weights: GatedDeltaWeights, lines: int | str) -> None:
    heads, device = weights._heads, weights.device
    check_tensor(
        "ring.updates", ring.updates, FLOATS, (lines, heads.num_v_heads, "rows", heads.head_v_dim), device=device
    )
    lines, _, rows, _ = ring.updates.shape
    check_tensor("ring.keys", ring.keys, FLOATS, (lines, heads.num_k_heads, rows, heads.head_k_dim), device=device)
    check_tensor("ring.log_decays", ring.log_decays, (torch.float32,), (lines, heads.num_v_heads, rows), device=device)
    check_optional("ring.cursors", ring.cursors, (torch.int32,), (lines, 2), device=device)
    window = check_int("ring.window", ring.window, 1, MAX_WINDOW)
    if ring.cursors is None:
        check_int("the number of rows of a ring with no cursors", rows, 1, MAX_WINDOW)
    elif rows <= window:
        raise Unsupported(f"ring.updates has {rows} rows; a window of {window} needs at least {window + 1}")
