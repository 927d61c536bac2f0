"""The jitted steps through which the one matmul kernel reads any format."""

from dataclasses import dataclass, replace
from typing import Any

_STEPS = ("locate", "find_rows", "start", "load", "dot", "advance", "finish")


@dataclass(frozen=True, repr=False)
class MatmulSteps:
    """The kernel takes this as a constexpr, and calls the steps in this order:

        expert = locate(weights, expert_id, rows, FORMAT)
        cursor = start(find_rows(expert, rows), BLOCK_K)
        for k in range(0, K, BLOCK_K):
            acc = dot(acc, load(cursor, k, K, BLOCK_K, EVICTION_POLICY, FORMAT), inputs, input_scales, FORMAT)
            cursor = advance(cursor, BLOCK_K)
        result = finish(acc.to(tl.float32), expert)

    `weights` is a `WeightArgs`, `rows` is the int64 vector of the BLOCK_N weight rows that a program takes, and FORMAT
    is this object. `find_rows` returns a tuple that begins with those rows' addresses. `expert`, `cursor` and what
    `load` returns are the format's own. `inputs` is [BLOCK_K, BLOCK_M], and zero past K. `input_scales` is None unless
    the inputs are quantised in groups. `acc` and `result` are [BLOCK_N, BLOCK_M]; `acc` is int32 for int8 inputs, and
    otherwise fp32 as `result` is.
    """

    name: str
    locate: Any
    find_rows: Any
    start: Any
    load: Any
    dot: Any
    advance: Any
    finish: Any
    # Whether `load` reads more than the dot's operand. Triton loads that ahead of its use only if it is asked to.
    loads_scales: bool = False
    format: Any = None  # The `WeightFormat`, for its sizes.
    ptx: bool = False

    def given(self, format: Any, ptx: bool) -> "MatmulSteps":
        return replace(self, name=format.key.replace(" ", "_").replace("-", "m") + "_ptx" * ptx, format=format, ptx=ptx)

    def __repr__(self) -> str:
        return self.name  # Triton builds function names from this.

    @property
    def cache_key(self) -> str:
        """Triton keys its disk cache on this, so that a kernel is compiled again when a step changes."""
        return "-".join([self.name, str(self.loads_scales), *(getattr(self, step).cache_key for step in _STEPS)])
