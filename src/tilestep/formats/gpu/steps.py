"""The jitted steps through which the one matmul kernel reads any format."""

from dataclasses import dataclass, replace
from typing import Any

from tilestep._runtime.target import Target

_STEPS = ("locate", "find_rows", "start", "load", "dot", "advance", "finish", "block_scales", "load_piece", "widen")


@dataclass(frozen=True, repr=False)
class MatmulSteps:
    """One format's jitted steps. The matmul kernel takes this object as a constexpr, and calls them in this order:

        expert = locate(weights, expert_id, rows, FORMAT)
        cursor = start(find_rows(expert, rows), K, BLOCK_K, FORMAT)
        for k in range(0, K, BLOCK_K):
            acc = dot(acc, load(cursor, k, K, BLOCK_K, EVICTION_POLICY, FORMAT), inputs, input_scales, FORMAT)
            cursor = advance(cursor, k, K, BLOCK_K, FORMAT)
        result = finish(acc.to(tl.float32), expert)

    `weights` is a `WeightArgs`, `rows` is the int64 vector of the BLOCK_N weight rows that a program takes, and FORMAT
    is this object. `find_rows` returns a tuple that begins with those rows' addresses. `expert`, `cursor` and what
    `load` returns are the format's own. `inputs` is [BLOCK_K, BLOCK_M], and zero past K. `input_scales` is None unless
    the inputs are quantised in groups. `acc` and `result` are [BLOCK_N, BLOCK_M]; `acc` is int32 for int8 inputs, and
    otherwise fp32 as `result` is.

    The kernels for a few tokens read the codes themselves, from the rows' addresses and the column stride that follows
    them. They multiply by `block_scales(row_starts, K, BLOCK_K, FORMAT)`, which is [rows, n] for n equal runs of the
    BLOCK_K inputs, and then call `finish`.

    `linear_strips` gives each thread a row of its own, from which it takes 16 bytes at a time:

        values, scales = widen(load_piece(row_starts, k, K, FORMAT), FORMAT)

    There k is [rows, 1], and a piece from K on is zeros. `values` is [rows, inputs of a piece] in bf16. Their products
    are multiplied by `scales`, which is 1.0 or [rows, 1], and their sums go to `finish`.
    """

    name: str
    locate: Any
    find_rows: Any
    start: Any
    load: Any
    dot: Any
    advance: Any
    finish: Any
    block_scales: Any
    load_piece: Any
    widen: Any
    # Whether `load` reads more than the dot's operand. Triton loads that ahead of its use only if it is asked to.
    loads_scales: bool = False
    format: Any = None  # The `WeightFormat`, for its sizes.
    ptx: bool = False
    wgmma: bool = False

    def given(self, format: Any, target: Target) -> "MatmulSteps":
        name = format.key.replace(" ", "_").replace("-", "m") + "_ptx" * target.has_ptx + "_wgmma" * target.has_wgmma
        return replace(self, name=name, format=format, ptx=target.has_ptx, wgmma=target.has_wgmma)

    def __repr__(self) -> str:
        return self.name  # Triton builds function names from this.

    @property
    def cache_key(self) -> str:
        """Triton keys its disk cache on this, so that a kernel is compiled again when a step changes."""
        return "-".join([self.name, str(self.loads_scales), *(getattr(self, step).cache_key for step in _STEPS)])
