"""Cases for `decode_attention`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div
from tilestep.harness.cases import Arguments, Case, Mismatch, Random, starts_of
from tilestep.harness.families.attention import oracle
from tilestep.kv.attention.api import decode_attention


@dataclass(frozen=True)
class AttentionCase(Case):
    """Sequences of these `lengths` take their numbers of new tokens from `new`, in turn. `spare` rows are of none.

    Slots that hold no token are NaN, and so is the block that the table's unused entries name.
    """

    family: ClassVar[str] = "attention"
    operator = staticmethod(decode_attention)
    definition = staticmethod(oracle.decode_attention)
    runs_on_ascend = False

    label: str
    lengths: Sequence[int]
    q_heads: int
    kv_heads: int
    size: int
    block_size: int
    new: Sequence[int] = (1,)
    spare: int = 0
    dtype: torch.dtype = torch.bfloat16
    scale: float | None = None
    by_token: bool = True  # A slot's heads are neighbours.
    index_dtype: torch.dtype = torch.int32

    @property
    def counts(self) -> list[int]:
        return [min(self.new[index % len(self.new)], length) for index, length in enumerate(self.lengths)]

    @property
    def tokens(self) -> int:  # type: ignore[override]
        return sum(self.counts) + self.spare

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        random, needed = Random(device, seed), [ceil_div(length, self.block_size) for length in self.lengths]
        shape = (self.block_size, self.kv_heads) if self.by_token else (self.kv_heads, self.block_size)
        cache = random.normal(sum(needed) + 1, *shape, 2 * self.size, dtype=self.dtype)
        cache = cache.transpose(1, 2) if self.by_token else cache
        unused, *free = random.permutation(len(cache))
        cache[unused], blocks, width = torch.nan, iter(free), max(needed, default=0) + 1
        rows = [[*islice(blocks, count), *[unused] * (width - count)] for count in needed]
        for row, length in zip(rows, self.lengths, strict=True):
            cache[row[length // self.block_size], :, length % self.block_size :] = torch.nan

        def indices(values: Sequence[Any]) -> Tensor:
            return torch.tensor(values, dtype=self.index_dtype, device=device)

        return {
            "q": random.normal(self.tokens, self.q_heads * self.size, dtype=self.dtype) * 3,  # So a few keys matter.
            "kv_cache": cache,
            "block_table": indices(rows).view(len(rows), width),
            "seq_lens": indices(self.lengths),
            "query_start_loc": indices(starts_of(self.counts)),
            "max_query_len": max(self.new),
            "scale": self.scale,
            "backend": backend,
        }

    def compare(self, arguments: Arguments, result: Any, expected: Any) -> None:
        """The weights and the result are each rounded once. A value is held to its head's largest."""
        got, want = result.reshape(-1, self.size).double(), expected.reshape(-1, self.size)
        allowed = max(1.5 * torch.finfo(self.dtype).eps, 2e-5) * want.abs().amax(1, keepdim=True)
        if not (right := ((got - want).abs() <= allowed).all(1)).all():
            token, head = divmod(int((~right).nonzero()[0]), self.q_heads)
            raise Mismatch(f"head {head} of token {token} differs from the oracle's")
