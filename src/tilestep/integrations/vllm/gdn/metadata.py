"""Reusing a decode step's metadata, which takes vLLM about a tenth of the host's time for the step.

For CUDA graphs, vLLM copies a decode step's indices into buffers that never move. So two steps of one size have equal
metadata, and differ only in what those buffers hold. We keep the first step's, and repeat only the copies.
"""

from typing import Any

from torch import Tensor

from tilestep.integrations.common.patches import Patches
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.counting import tally

REUSED = "gdn_metadata"  # The steps whose metadata we reused.


def install(patches: Patches) -> None:
    """Replace the methods of vLLM's builder."""
    stock = symbols.GDN_BUILDER.get()
    stock_build, stock_update = stock.build, stock.update_block_table

    def build(
        self: Any,
        common_prefix_len: int,
        common_attn_metadata: Any,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> Any:
        batch = common_attn_metadata
        arguments = common_prefix_len, batch, num_accepted_tokens, num_decode_draft_tokens_cpu, fast_build
        if type(self) is not stock or not _is_plain_decode(self, batch):
            return stock_build(self, *arguments)
        by_size, size = vars(self).setdefault("_tilestep", {}), (batch.num_reqs, batch.num_actual_tokens)
        if (metadata := by_size.get(size)) is None:
            metadata = by_size[size] = stock_build(self, *arguments)
            metadata._tilestep_groups = {}
            return metadata
        _copy_lines(self, batch.block_table_tensor, metadata)
        metadata.non_spec_query_start_loc.copy_(batch.query_start_loc, non_blocking=True)
        if metadata.replayssm_seq_lens_d is not None:  # With a ring and prefix caching. It is a view, and no copy.
            metadata.replayssm_seq_lens_d = batch.seq_lens[: batch.num_reqs]
        tally.serve(REUSED)
        return metadata

    def update_block_table(self: Any, metadata: Any, blk_table: Tensor, slot_mapping: Tensor) -> Any:
        """Each further cache group has a builder of its own, which starts from the first group's metadata."""
        by_builder = getattr(metadata, "_tilestep_groups", {})
        if (own := by_builder.get(self)) is None:
            own = by_builder[self] = stock_update(self, metadata, blk_table, slot_mapping)
        else:
            _copy_lines(self, blk_table, own)
            own.replayssm_seq_lens_d = metadata.replayssm_seq_lens_d
        return own

    patches.set_methods(stock, build, update_block_table)


def _is_plain_decode(builder: Any, batch: Any) -> bool:
    """Whether each request has one token that is no part of its prompt, and vLLM will use the graphs' buffers."""
    return bool(
        batch.max_query_len == 1
        and builder.use_full_cuda_graph
        and batch.num_reqs <= builder.decode_cudagraph_max_bs
        and not builder.use_spec_decode
        and (_aligned_lines(builder) is not None) == builder.vllm_config.cache_config.enable_prefix_caching
        and batch.is_prefilling is not None
        and not any(batch.is_prefilling.tolist())
    )


def _aligned_lines(builder: Any) -> Tensor | None:
    """With prefix caching, the runner has picked each request's state lines from its block table."""
    return getattr(builder, "mamba_aligned_state_indices", None)


def _copy_lines(builder: Any, block_table: Tensor, metadata: Any) -> None:
    lines = block_table if (aligned := _aligned_lines(builder)) is None else aligned
    metadata.non_spec_state_indices_tensor.copy_(lines[: metadata.num_decodes, 0], non_blocking=True)
