"""`qk_norm_rope` prepares the queries of a gated attention layer, and writes its keys and values to the cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported, check_int
from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.rows import has_fast_rows, packed_like
from tilestep._runtime.target import gpu_target
from tilestep.kv.rope import torch_backend
from tilestep.kv.rope.arguments import MAX_HEAD_SIZE, RopeCall, check_rope, check_rope_values, q_width


def qk_norm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    *,
    eps: float = 1e-6,
    gemma: bool = False,
    mrope_section: Sequence[int] | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Normalise and rotate each query and key head, store keys and values in `kv_cache`, and return queries and gates.

    A row of `qkv` has each query head followed by its gate, then the key heads, and then the value heads, as in
    Qwen3.5. Both results are [tokens, query heads x head size]. A head's RMS norm is rounded to qkv's dtype. Row p of
    `cos_sin` has the R cosines and then the R sines of position p, and they turn the head's values i and R + i.

    `positions` is [tokens], or [3, tokens] with an `mrope_section` of (time, height, width) pairs, which take turns.
    `kv_cache` is [blocks, heads, block size, 2 x head size], with the key first. A token whose slot is negative, or
    that lies past the end of `slots`, is not stored.
    """
    height, width = _sections(mrope_section, positions)
    return _operator(RopeCall(
        qkv=qkv, q_weight=q_weight, k_weight=k_weight, cos_sin=cos_sin, positions=positions, kv_cache=kv_cache,
        slots=slots, eps=eps, gemma=gemma, height_pairs=height, width_pairs=width, q=None, gate=None, backend=backend,
    ))  # fmt: skip


def _sections(sections: Sequence[int] | None, positions: Tensor) -> tuple[int, int]:
    if sections is None:
        if isinstance(positions, Tensor) and positions.dim() == 2:
            raise Unsupported("positions has several rows; pass mrope_section too")
        return 0, 0
    if not isinstance(sections, (list, tuple)) or len(sections) != 3:  # torch 2.7 cannot trace a union of types.
        raise Unsupported(f"mrope_section is {sections!r:.40}; expected three counts, for time, height and width")
    _, height, width = [check_int("a count of mrope_section", count, 0, MAX_HEAD_SIZE) for count in sections]
    return height, width


def _new_rows(call: RopeCall) -> Tensor:
    return call.qkv.new_empty((call.qkv.size(0), q_width(call)))


def _plan(call: RopeCall) -> Implementation:
    if (target := gpu_target("qk_norm_rope", call.backend, call.qkv.device)) is None:
        return torch_backend.run
    if not has_fast_rows(call.qkv):
        return _run_packed
    from tilestep.kv.rope.launcher import plan  # It imports Triton.

    return plan(call, target)


@torch.no_grad()
def _run_packed(call: RopeCall) -> None:
    """Activations in an odd layout pass through a packed copy, so that a layer needs only one set of kernels."""
    _operator(call._replace(qkv=packed_like(call.qkv).copy_(call.qkv)))


_operator = Operator(
    RopeCall,
    name="qk_norm_rope",
    check=check_rope,
    check_values=check_rope_values,
    plan=_plan,
    varying=("qkv", "positions", "slots", "q", "gate"),
    outputs={"q": _new_rows, "gate": _new_rows},
    mutated=("kv_cache",),
)
