"""A steady step's inputs and attention metadata. The card has all that they depend on, so one graph prepares them."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.vllm import symbols


class Prepared(NamedTuple):
    """What the runner's later calls for this step return."""

    tables_and_slots: tuple[tuple[Tensor, ...], Tensor]
    metadata: dict[str, Any]
    model_inputs: dict[str, Tensor]


def is_decode(runner: Any, requests: Any) -> bool:
    """Whether each request has its next token, and as many drafts as the engine ever makes."""
    count, drafts = len(requests.req_ids), requests.num_draft_tokens_np
    drafted = 0 if drafts is None else int(drafts.sum())
    return not requests.has_prefill and requests.num_tokens == count + drafted == count * runner.decode_query_len


def adopt_rows(template: Any, batch: Any) -> None:
    """Point an earlier `InputBatch` of the same size at these requests."""
    template.idx_mapping.copy_(batch.idx_mapping)
    template.expanded_idx_mapping.copy_(batch.expanded_idx_mapping)


def next_batch(runner: Any, template: Any, scheduled: Any, requests: Any) -> Any:
    """The step's `InputBatch`: the tensors of an earlier one of its size, and the host's view of these requests."""
    batch, computed = copy(template), runner.req_states.num_computed_tokens_np[requests.idx_mapping_np]
    lengths = np.zeros(batch.num_reqs_after_padding, np.int32)
    lengths[: len(computed)] = computed + requests.num_scheduled_tokens
    batch.req_ids, batch.idx_mapping_np = requests.req_ids, requests.idx_mapping_np
    batch.num_computed_tokens_np, batch.seq_lens_cpu_upper_bound = computed, torch.from_numpy(lengths)
    batch.prefill_len_np = requests.prefill_len_np
    batch.num_computed_prefill_tokens_np = requests.num_computed_prefill_tokens_np
    batch.has_structured_output_reqs = scheduled.has_structured_output_requests
    return batch


def prepare_any_length(runner: Any, batch: Any, mode: Any) -> Prepared:
    """Launch all that vLLM does before the model. Like the model's own graph, it is planned for the longest request."""
    batch, buffers, states = copy(batch), runner.input_buffers, runner.req_states
    batch.seq_lens_cpu_upper_bound = batch.seq_lens_cpu_upper_bound.sign() * runner.max_model_len
    symbols.PREPARE_POSITIONS.get()(
        batch.idx_mapping, batch.query_start_loc, states.num_computed_tokens.gpu, buffers.positions, buffers.seq_lens
    )
    # It returns the rows that have logits. Every token has, so those are the template's.
    symbols.PREPARE_TOKENS.get()(
        buffers.input_ids, batch.idx_mapping, states.last_sampled_tokens, batch.query_start_loc, batch.seq_lens,
        states.prefill_len.gpu, states.draft_tokens, batch.cu_num_logits, batch.num_tokens,
    )  # fmt: skip
    with Patches() as patches:
        for upload in symbols.MASK_UPLOADS:
            patches.set(upload.module(), upload.name, partial(_mask_of_rows, batch))
        return prepare_attention(runner, batch, mode, moves_states=True)


def _mask_of_rows(batch: Any, mask: Tensor, device: Any = None, out: Tensor | None = None) -> Tensor:
    """With drafts, vLLM sends the card a mask of the rows that verify and one of the others, which are the padding."""
    is_request = [row < batch.num_reqs for row in range(batch.num_reqs_after_padding)]
    if mask.tolist() == is_request:
        return torch.gt(batch.seq_lens, 0, out=out)
    if (~mask).tolist() == is_request:
        return torch.eq(batch.seq_lens, 0, out=out)
    raise Unsupported("the attention metadata takes values from the host")


def announce_step(runner: Any, batch: Any) -> None:
    """Leave on the host what vLLM's own preparation would: it moves the rings' cursors by these starts afterwards."""
    runner.model_state._replayssm_query_start_loc = batch.query_start_loc


def prepare_attention(runner: Any, batch: Any, mode: Any, moves_states: bool) -> Prepared:
    """With prefix caching, a state moves to its next block before the step. All the rest can be done twice."""
    state, caches = runner.model_state, runner.kv_cache_config
    tables, slots = runner.prepare_attn(batch)
    if moves_states:
        state.preprocess_state(batch, tables, caches, runner.req_states.num_computed_tokens.gpu)
    metadata = state.prepare_attn(batch, mode, tables, slots, runner.attn_groups, caches)
    return Prepared((tables, slots), metadata, state.prepare_inputs(batch, runner.req_states))


def read_by_the_model(batch: Any, prepared: Prepared) -> Iterator[Tensor]:
    """The tensors that the self-check compares. FlashAttention's schedule is left out, since it has unwritten gaps."""
    tables, slots = prepared.tables_and_slots
    yield from (batch.idx_mapping, batch.input_ids, batch.positions, batch.seq_lens, batch.query_start_loc)
    yield from (batch.logits_indices, batch.expanded_idx_mapping, *tables, slots, *prepared.model_inputs.values())
    for metadata in {id(each): each for each in prepared.metadata.values()}.values():
        if symbols.GDN_METADATA.is_class_of(metadata):
            for name in symbols.GDN_STEP_TENSORS.split():
                if (tensor := getattr(metadata, name)) is not None:
                    yield tensor
