"""The jitted steps through which the one matmul kernel reads any format."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, repr=False)
class MatmulSteps:
    """The kernel takes this as a constexpr, and calls the steps in this order:

        expert = locate(weights, expert_id, rows)
        cursor = start(find_rows(expert, rows), BLOCK_K)
        for k in range(0, K, BLOCK_K):
            acc = dot(acc, load(cursor, k, K, BLOCK_K, EVICTION_POLICY), inputs)
            cursor = advance(cursor, BLOCK_K)
        result = finish(acc.to(tl.float32), expert)

    `weights` is a `WeightArgs`, and `rows` is the int64 vector of the BLOCK_N weight rows that a program takes.
    `find_rows` returns a tuple that begins with those rows' addresses. `expert`, `cursor` and what `load` returns are
    the format's own. `inputs` is [BLOCK_K, BLOCK_M], and zero past K.
    `acc` and `result` are [BLOCK_N, BLOCK_M]; `acc` is int32 for int8 inputs, and otherwise fp32 as `result` is.
    """

    name: str
    locate: Any
    find_rows: Any
    start: Any
    load: Any
    dot: Any
    advance: Any
    finish: Any

    def __repr__(self) -> str:
        return self.name  # Triton builds function names from this.

    @property
    def cache_key(self) -> str:
        """Triton keys its disk cache on this, so that a kernel is compiled again when a step changes."""
        return "-".join(getattr(self, step.name).cache_key for step in fields(self) if step.name != "name")
