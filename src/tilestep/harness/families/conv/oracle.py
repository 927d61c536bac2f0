"""Slow, literal definitions of the conv operators. They share no code with them, and change no argument."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def _convolve(z: Tensor, weight: Tensor, bias: Tensor | None, activation: object) -> Tensor:
    """Convolve z, which is [dim, history + tokens] in float64."""
    width = weight.shape[1]
    tokens = z.shape[1] - width + 1
    y = torch.zeros_like(z[:, :tokens])
    for j in range(width):
        y += weight[:, j, None].double() * z[:, j : j + tokens]
    if bias is not None:
        y += bias[:, None].double()
    return y * torch.sigmoid(y) if activation else y


def _listed(values: Tensor | None, default: Sequence[Any]) -> list[Any]:
    return list(default) if values is None else (values[:, 0] if values.dim() == 2 else values).tolist()


def conv_prefill(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor | None,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: object = "silu",
    pad_slot_id: int | None = -1,
    null_block_id: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The float64 result and the state pool afterwards."""
    starts, kept = query_start_loc.tolist(), weight.shape[1] - 1
    count = len(starts) - 1
    lines, resumes = _listed(cache_indices, range(count)), _listed(has_initial_state, [False] * count)
    y = torch.zeros_like(x, dtype=torch.float64)
    pool = None if conv_states is None else conv_states.clone()
    for start, end, line, resume in zip(starts, starts[1:], lines, resumes, strict=False):
        padding = line < 0 or line in (pad_slot_id, null_block_id) or (pool is not None and line >= len(pool))
        if padding or not 0 <= start < end <= x.shape[1]:
            continue
        history = pool[line, :, :kept].double() if pool is not None and resume else y.new_zeros(len(x), kept)
        z = torch.cat([history, x[:, start:end].double()], 1)
        y[:, start:end] = _convolve(z, weight, bias, activation)
        if pool is not None:
            pool[line, :, :kept] = z[:, end - start :]
    return y, pool


def conv_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: object = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = None,
    has_initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The float64 result and the state pool afterwards."""
    y, pool, kept = torch.zeros_like(x, dtype=torch.float64), conv_state.clone(), weight.shape[1] - 1
    if query_start_loc is None:
        pairs = [(a, b) if x.dim() == 3 else (a[:, None], b[:, None]) for a, b in zip(x, y, strict=True)]
    else:
        starts = query_start_loc.tolist()
        spans = pairwise(starts)
        rows = [slice(a, b) if 0 <= a <= b <= min(len(x), a + max_query_len) else slice(0) for a, b in spans]
        pairs = [(x[some].t(), y[some].t()) for some in rows]
    lines, resumes = _listed(conv_state_indices, range(len(pairs))), _listed(has_initial_state, [True] * len(pairs))
    accepted = _listed(num_accepted_tokens, [1] * len(pairs))
    for (tokens, result), line, resume, taken in zip(pairs, lines, resumes, accepted, strict=True):
        if not 0 <= line < len(pool) or line == null_block_id or not tokens.shape[1]:
            continue
        first = min(max(taken, 1), pool.shape[2] - kept + 1) - 1
        history = pool[line, :, first : first + kept].double() if resume else y.new_zeros(len(weight), kept)
        z = torch.cat([history, tokens.double()], 1)
        result[:] = _convolve(z, weight, bias, activation)
        new = z[:, tokens.shape[1] :] if num_accepted_tokens is None else z[:, 1:]
        pool[line, :, : new.shape[1]] = new
    return y, pool
