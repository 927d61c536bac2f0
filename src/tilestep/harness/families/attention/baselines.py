"""Baselines for `decode_attention`."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

from torch import Tensor

from tilestep.harness.baselines import PLAIN, Baseline, Comparison, peer
from tilestep.harness.cases import Arguments
from tilestep.harness.families.attention.cases import AttentionCase
from tilestep.harness.measure.timing import rotation_count
from tilestep.integrations.common.patches import find

_FLASH = "vllm.vllm_flash_attn"
_READ_WORDS = 2048
_GRAPH_SPLITS = 32  # vLLM's `flash_attn_max_num_splits_for_cuda_graph`.


def compare(case: AttentionCase, arguments: Arguments) -> Comparison:
    """The limit reads as many bytes as the sequences' keys and values have."""
    cache, values = arguments["kv_cache"], sum(case.lengths) * case.kv_heads * 2 * case.size
    count = min(rotation_count(cache.device, values * cache.element_size()), 64)
    rotation = [arguments, *(deepcopy(arguments) for _ in range(count - 1))]
    baselines = [Baseline(PLAIN, lambda given: partial(case.run, given | {"backend": "torch"}), graphable=False)]
    if cache.is_cuda and (flash := peer(_FLASH)) and flash.is_fa_version_supported(3):
        baselines.append(Baseline("vLLM", partial(_flash_attention, case)))
    return Comparison(rotation, [[_reader(given["kv_cache"], values) for given in rotation]], baselines)


def _reader(cache: Tensor, values: int) -> Callable[[], object]:
    halves = cache.as_strided((2, 1, values // 2), (values // 2, 1, 1))
    if not cache.is_cuda:
        return halves.max
    from tilestep.harness.families.moe.kernel_roofline import reader  # It imports Triton.

    return reader(halves.unbind(), halves.new_zeros(1).int(), _READ_WORDS)


def _flash_attention(case: AttentionCase, given: Arguments) -> Callable[[], Tensor]:
    """FlashAttention 3 as in a full graph of vLLM's. Its schedule serves all layers, and so is not timed."""
    q, table, lengths = given["q"].view(case.tokens, -1, case.size), given["block_table"], given["seq_lens"]
    common = {"max_seqlen_q": max(case.new), "max_seqlen_k": table.shape[1] * case.block_size, "causal": True}
    common |= {"cu_seqlens_q": given["query_start_loc"], "num_splits": _GRAPH_SPLITS}
    schedule = find(f"{_FLASH}:get_scheduler_metadata")(
        batch_size=len(lengths), num_heads_q=case.q_heads, num_heads_kv=case.kv_heads, headdim=case.size,
        cache_seqlens=lengths, qkv_dtype=q.dtype, page_size=case.block_size, **common,
    )  # fmt: skip
    attend = partial(
        find(f"{_FLASH}:flash_attn_varlen_func"), q, *given["kv_cache"].transpose(1, 2).split(case.size, 3),
        seqused_k=lengths, block_table=table, scheduler_metadata=schedule, fa_version=3, **common,
    )  # fmt: skip
    return lambda: attend().flatten(1)
