"""What a ring stands for, in float64. It shares no code with the operators, and changes no argument."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep.harness.families.delta import oracle

Given = dict[str, Any]  # A call's arguments, with its ring's fields among them.


class Answer(NamedTuple):
    """A step's result and pools. `true_states` is what each line stands for, once all of its tokens are accepted."""

    out: Tensor
    conv_states: Tensor
    states: Tensor
    true_states: Tensor


class Held(NamedTuple):
    """A live sequence, and the tokens that its ring held before the step."""

    number: int
    line: int
    length: int
    start: int
    tokens: int
    folds: bool


def live_sequences(given: Given) -> Iterator[Held]:
    lines, starts = given["state_indices"].tolist(), given.get("query_start_loc")
    bounds = pairwise(range(len(lines) + 1) if starts is None else starts.tolist())
    for number, (line, (first, end)) in enumerate(zip(lines, bounds, strict=True)):
        if 0 <= line < len(given["updates"]) and line != given["null_block_id"] and first < end:
            if given["cursors"] is None:
                flush = "flush" in given and bool(given["flush"][number])
                yield Held(number, line, 1, 0, int(given["write_positions"][number]), flush)
            else:
                start, tokens = given["cursors"][line].tolist()
                yield Held(number, line, end - first, start, tokens, tokens + end - first > given["window"])


def true_state(given: Given, line: int, start: int, tokens: int) -> Tensor:
    """Replay a line's tokens onto its state, one by one."""
    state, before = given["states"][line].double(), 0
    for token in range(tokens):
        row = (start + token) % given["updates"].shape[2]
        update, key, log_decay = (given[name][line, :, row].double() for name in ("updates", "keys", "log_decays"))
        key = key.repeat_interleave(len(update) // len(key), 0)
        state = state * (log_decay - before).exp()[:, None, None] + update[:, :, None] * key[:, None]
        before = 0 if given["cursors"] is None else log_decay
    return state


def true_states(given: Given) -> Tensor:
    """The pool of states, with each sequence's ring folded in."""
    states = given["states"].to(torch.float64, copy=True)
    for held in live_sequences(given):
        states[held.line] = true_state(given, held.line, held.start, held.tokens)
    return states


def true_states_after(given: Given) -> Tensor:
    """The same for the pools that a step has left, with all of its tokens."""
    states = given["states"].to(torch.float64, copy=True)
    for _, line, length, start, tokens, folds in live_sequences(given):
        if not folds:
            states[line] = true_state(given, line, start, tokens + length)
        elif given["cursors"] is not None:
            states[line] = true_state(given, line, start + tokens, length)
    return states


def update(**given: Any) -> Answer:
    """Define `gated_delta_ring_update` as a verify step whose every column is the sequence's one line."""
    before, lines, longest = true_states(given), given["state_indices"], given.get("max_query_len", 1)
    optional = {name: given.get(name) for name in ("query_start_loc", "token_indices", "null_block_id")}
    accepted = given.get("num_accepted_tokens", torch.ones_like(lines))
    out, conv_states, after = oracle.gated_delta(
        given["qkvz"], given["ba"], given["weights"], given["conv_states"], before, lines[:, None].expand(-1, longest),
        resumes_by_default=True, num_accepted_tokens=accepted, **optional,
    )  # fmt: skip
    states = given["states"].clone()
    for held in live_sequences(given):
        if held.folds:
            states[held.line] = (after if given["cursors"] is None else before)[held.line]
    return Answer(out, conv_states, states, after)


def accept(**given: Any) -> tuple[Tensor, Tensor]:
    """The cursors and the conv's pool after `gated_delta_ring_accept`."""
    cursors, conv_states = given["cursors"].clone(), given["conv_states"].clone()
    columns, accepted = given["weights"].conv_weight.shape[1] - 1, given.get("num_accepted_tokens")
    for number, line, length, start, tokens, folds in live_sequences(given):
        kept = length if accepted is None else min(max(int(accepted[number]), 1), length)
        cursor = ((start + tokens) % given["updates"].shape[2], kept) if folds else (start, tokens + kept)
        cursors[line] = cursors.new_tensor(cursor)
        conv_states[line, :, :columns] = given["conv_states"][line, :, kept - 1 : kept - 1 + columns]
    return cursors, conv_states


def flush(**given: Any) -> tuple[Tensor, Tensor | None]:
    """The states and the cursors after `gated_delta_ring_flush`."""
    cursors = None if given["cursors"] is None else given["cursors"].clone()
    if cursors is not None:
        cursors[[held.line for held in live_sequences(given)]] = 0
    return true_states(given), cursors
