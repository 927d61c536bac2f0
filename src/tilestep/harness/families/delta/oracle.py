"""The gated delta rule as a token loop in float64. It shares no code with the operators, and changes no argument."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights


class Answer(NamedTuple):
    """The result in float64, and the pools afterwards. A row that no token names is NaN."""

    out: Tensor
    conv_states: Tensor
    states: Tensor


def _in_plain_order(qkvz: Tensor, ba: Tensor, weights: GatedDeltaWeights) -> list[Tensor]:
    """q, k, v, z, b and a, each [tokens, its columns]."""
    runs = weights.num_k_heads if weights.interleaved else 1
    keys, values = weights.num_k_heads * weights.head_k_dim // runs, weights.num_v_heads * weights.head_v_dim // runs
    parts = qkvz.unflatten(1, (runs, -1)).split([keys, keys, values, values], 2)
    return [part.flatten(1) for part in (*parts, *ba.unflatten(1, (runs, -1)).chunk(2, 2))]


def token_loop(
    qkvz: Tensor, ba: Tensor, weights: GatedDeltaWeights, history: Tensor, state: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each token: its output, every conv input so far as [channels, columns], and the state after it."""
    q, k, v, z, b, a = _in_plain_order(qkvz, ba, weights)
    inputs, length, width = torch.cat([history, torch.cat([q, k, v], 1).t()], 1), len(qkvz), history.shape[1] + 1
    mixed = torch.zeros_like(inputs[:, :length])
    for j in range(width):
        mixed += weights.conv_weight[:, j, None].double() * inputs[:, j : j + length]
    if weights.conv_bias is not None:
        mixed += weights.conv_bias[:, None].double()
    q, k, v = F.silu(mixed).t().split([q.shape[1], k.shape[1], v.shape[1]], 1)
    q, k = (each.unflatten(1, (weights.num_k_heads, -1)) for each in (q, k))
    q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    v, z = (each.unflatten(1, (weights.num_v_heads, -1)) for each in (v, z))
    key_head = torch.arange(weights.num_v_heads, device=q.device) // (weights.num_v_heads // weights.num_k_heads)
    beta = b.sigmoid() * (2 if weights.allow_negative_eigenvalues else 1)
    decay = (-weights.A_log.double().exp() * F.softplus(a + weights.dt_bias.double(), threshold=50)).exp()
    gate = weights.norm_weight.double() * (z.sigmoid() if weights.gate == "sigmoid" else F.silu(z))
    for t in range(length):
        query, key = q[t, key_head, None] / weights.head_k_dim**0.5, k[t, key_head, None]
        state = state * decay[t, :, None, None]
        state = state + (beta[t, :, None] * (v[t] - (state * key).sum(2)))[..., None] * key
        o = (state * query).sum(2)
        y = o / (o.square().mean(1, keepdim=True) + weights.eps).sqrt() * gate[t]
        yield y.flatten(), inputs[:, : t + width], state


def gated_delta(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    conv_states: Tensor,
    states: Tensor,
    state_indices: Tensor,
    *,
    resumes_by_default: bool,
    query_start_loc: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    max_query_len: int | None = None,
    num_accepted_tokens: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    token_indices: Tensor | None = None,
    null_block_id: int | None = None,
) -> Answer:
    """Define `gated_delta_fn` and `gated_delta_update`, which differ in their arguments and `resumes_by_default`."""

    def listed(values: Tensor | None, default: Any) -> list[Any]:
        return list(default) if values is None else values.tolist()

    def is_line(line: int) -> bool:
        return 0 <= line < min(len(states), len(conv_states)) and line != null_block_id

    rows, count, kept = listed(token_indices, range(len(qkvz))), len(state_indices), weights.conv_weight.shape[1] - 1
    resumes, accepted = (
        listed(has_initial_state, [resumes_by_default] * count),
        listed(num_accepted_tokens, [1] * count),
    )
    offsets, checkpoints = listed(checkpoint_offsets, [0] * count), listed(checkpoint_indices, [-1] * count)
    out = qkvz.new_full((len(qkvz), weights.num_v_heads * weights.head_v_dim), torch.nan, dtype=torch.float64)
    out[rows] = 0
    after = Answer(out, conv_states.clone(), states.clone())
    for i, (start, end) in enumerate(pairwise(listed(query_start_loc, range(count + 1)))):
        lines, own = state_indices[i].reshape(-1).tolist(), rows[start:end]
        column = min(max(accepted[i], 1), len(lines)) - 1
        too_long = max_query_len is not None and end - start > max_query_len
        if too_long or not (0 <= start < end <= len(rows) and is_line(lines[0]) and is_line(lines[column])):
            continue
        first = min(column, conv_states.shape[2] - kept)
        history, state = conv_states[lines[0], :, first : first + kept].double(), states[lines[column]].double()
        if not resumes[i]:
            history, state = torch.zeros_like(history), torch.zeros_like(state)
        for t, (y, inputs, now) in enumerate(token_loop(qkvz[own].double(), ba[own].double(), weights, history, state)):
            out[own[t]] = y
            if num_accepted_tokens is not None:
                after.conv_states[lines[0], :, : kept + t] = inputs[:, 1:]
                if is_line(lines[t]):
                    after.states[lines[t]] = now
                continue
            for count_so_far, line in ((offsets[i], checkpoints[i]), (len(own), lines[0])):
                if count_so_far == t + 1 and is_line(line):
                    after.conv_states[line, :, :kept], after.states[line] = inputs[:, t + 1 :], now
    return after


def commit(
    weights: GatedDeltaWeights,
    conv_states: Tensor,
    states: Tensor,
    state_indices: Tensor,
    num_accepted_tokens: Tensor,
    null_block_id: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The pools once column 0's line holds what the next verify step would have started from."""
    new_conv_states, new_states, kept = conv_states.clone(), states.clone(), weights.conv_weight.shape[1] - 1
    for row, accepted in zip(state_indices, num_accepted_tokens.tolist(), strict=True):
        lines = row.reshape(-1).tolist()
        column = min(max(accepted, 1), len(lines)) - 1
        pair = lines[0], lines[column]
        if all(0 <= line < min(len(states), len(conv_states)) and line != null_block_id for line in pair):
            first = min(column, conv_states.shape[2] - kept)
            new_conv_states[lines[0], :, :kept] = conv_states[lines[0], :, first : first + kept]
            new_states[lines[0]] = states[lines[column]]
    return new_conv_states, new_states
