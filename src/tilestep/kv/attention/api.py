"""`decode_attention` attends from each sequence's few new tokens to its paged keys and values."""

import torch
from torch import Tensor

from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.rows import has_fast_rows, packed_like
from tilestep._runtime.target import gpu_target
from tilestep.kv.attention import torch_backend
from tilestep.kv.attention.arguments import AttentionCall, check_attention, check_attention_values


def decode_attention(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor,
    max_query_len: int = 1,
    *,
    scale: float | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return causal attention for a decode or verify step, as [tokens, query heads x head size] like q.

    Sequence s has the rows from `query_start_loc[s]` to `query_start_loc[s + 1]`. They are the last of its
    `seq_lens[s]` tokens, whose keys and values are already in the blocks `block_table[s]` of `kv_cache`. That is laid
    out as for `qk_norm_rope`. A row of no sequence gives zeros, and so does a sequence of more than `max_query_len`
    rows. The default `scale` is 1 / sqrt(head size).

    A call takes up to 256 sequences, and heads of up to 256 values. `max_query_len` times the query heads that share
    a key head is at most 64. The cores share all keys equally, so the last bits depend on the whole batch.
    """
    return _operator(AttentionCall(
        q=q, kv_cache=kv_cache, block_table=block_table, seq_lens=seq_lens, query_start_loc=query_start_loc,
        max_query_len=max_query_len, scale=scale, out=out, backend=backend,
    ))  # fmt: skip


def _plan(call: AttentionCall) -> Implementation:
    if (target := gpu_target("decode_attention", call.backend, call.q.device)) is None:
        return torch_backend.run
    if not (has_fast_rows(call.q) and has_fast_rows(call.out)):
        return _run_packed
    from tilestep.kv.attention.launcher import plan  # It imports Triton.

    return plan(call, target)


@torch.no_grad()
def _run_packed(call: AttentionCall) -> None:
    """Activations in an odd layout pass through packed copies, so that a layer needs only one set of kernels."""
    call.out.detach().copy_(_operator(call._replace(q=packed_like(call.q).copy_(call.q), out=None)))


_operator = Operator(
    AttentionCall,
    name="decode_attention",
    check=check_attention,
    check_values=check_attention_values,
    plan=_plan,
    varying=("q", "block_table", "seq_lens", "query_start_loc", "out"),
    outputs={"out": lambda call: packed_like(call.q)},
    mutated=("out",),
)
