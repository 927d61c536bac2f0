"""vLLM's metadata for a delta-rule layer, as the calls of one `Step`.

Under `--use-replayssm` a layer's page ends with three rings and two counters. With speculation those are a ring's
cursors, which vLLM's runner moves after sampling. Without it, one layer of each cache group plans every step.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from tilestep.integrations.common.mixer import Step
from tilestep.integrations.vllm import symbols
from tilestep.recurrent.gated_delta.ring.state_ring import StateRing

Rows = Mapping[str, Tensor]  # qkvz, ba and out.


def ring_of(layer: Any) -> StateRing | None:
    if not layer.use_replayssm:
        return None
    _, _, updates, keys, log_decays, *counters = layer.kv_cache  # vLLM 0.35 has no cursors, nor counters in the page.
    cursors = counters[0] if counters and layer.use_replayssm_trackers else None
    return StateRing(updates, keys, log_decays, cursors, layer.replayssm_buffer_len)


def step_of(layer: Any, batch: Any, rows: Rows) -> Step:
    """vLLM counts plain decodes as prefills when a step also has speculative ones."""
    ring = ring_of(layer)
    if ring is not None and ring.cursors is None:
        return _scheduled_step(layer, ring, batch, rows)
    prefill = _prefill(batch) if batch.num_prefills else None
    if not (count := batch.num_spec_decodes):
        # With cursors, such a token ends a prompt. Its ring is empty, and the runner expects it in the state.
        return Step(_decode(batch, rows) if batch.num_decodes and not prefill else None, prefill)
    verify = {
        "query_start_loc": batch.spec_query_start_loc[: count + 1],
        "token_indices": batch.spec_token_indx if prefill else None,
    }
    lines, accepted = batch.spec_state_indices_tensor[:count], batch.num_accepted_tokens[:count]
    if ring is None:
        verify.update(state_indices=lines, max_query_len=lines.shape[1], num_accepted_tokens=accepted)
        return Step(verify, prefill)
    verify.update(
        ring=ring, state_indices=lines[:, 0], max_query_len=1 + layer.num_spec, num_accepted_elsewhere=accepted
    )
    return Step(prefill=prefill, ring_update=verify)


def _decode(batch: Any, rows: Rows) -> dict[str, Any]:
    """The keywords for the step's one-token sequences, which come first. A graph's padding is among them."""
    lines, most = (
        batch.non_spec_state_indices_tensor,
        batch.num_decodes if batch.num_prefills else batch.num_actual_tokens,
    )
    lines = lines if len(lines) <= most else lines[:most]
    return {"state_indices": lines, **(_cut(rows, slice(len(lines))) if len(lines) < len(rows["qkvz"]) else {})}


def _prefill(batch: Any) -> dict[str, Any]:
    starts, saved = batch.non_spec_query_start_loc, batch.checkpoint
    return {
        "query_start_loc": starts,
        "state_indices": batch.non_spec_state_indices_tensor[: len(starts) - 1],
        "has_initial_state": batch.has_initial_state,
        "checkpoint_offsets": None if saved is None else saved.checkpoint_offsets,
        "checkpoint_indices": None if saved is None else saved.state_indices,
        "token_indices": batch.non_spec_token_indx if batch.num_spec_decodes else None,
    }


def _scheduled_step(layer: Any, ring: StateRing, batch: Any, rows: Rows) -> Step:
    """The decodes go through the ring, and only the prompts after them through `gated_delta_fn`."""
    decode, prefill, first = None, None, batch.num_decodes
    if first:
        decode = _decode(batch, rows)
        count = len(decode["state_indices"])
        decode.update(ring=ring, write_positions=batch.write_pos_d[:count], flush=batch.is_flush_d[:count])
    if batch.num_prefills:
        prefill = _prefill(batch)
    if prefill and first:
        prefill = _cut(
            {name: value for name, value in {**prefill, **rows}.items() if value is not None}, slice(first, None)
        )
        prefill["query_start_loc"] = batch.prefill_query_start_loc
    begin = partial(_plan, layer, batch, decode, prefill) if layer._plans_replayssm_decode else None
    return Step(prefill=prefill, ring_update=decode, begin=begin)


def _plan(layer: Any, batch: Any, decode: Any, prefill: Any) -> None:
    """Do what vLLM's own layer would: give each decode its row of the ring, and empty the prompts' rings."""
    positions = layer._replayssm_ring_start
    if decode:
        symbols.PLAN_RING.get()(
            positions, decode["state_indices"], batch.write_pos_d, batch.is_flush_d, layer.replayssm_buffer_len,
            seq_lens=batch.replayssm_seq_lens_d, align_block_size=batch.replayssm_align_block_size,
        )  # fmt: skip
    if prefill:
        positions.index_fill_(0, prefill["state_indices"].long(), 0)


def _cut(tensors: Rows, span: slice) -> dict[str, Tensor]:
    return {name: tensor[span] for name, tensor in tensors.items()}
