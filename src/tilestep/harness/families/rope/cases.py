"""Cases for `qk_norm_rope`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep.harness.cases import Arguments, Case, Mismatch, Random, require_close
from tilestep.harness.families.rope import oracle
from tilestep.kv.rope.api import qk_norm_rope

_POSITIONS = 500


@dataclass(frozen=True)
class RopeCase(Case):
    """With `ragged`, some slots are -1 and the last token has none. With `by_token`, a slot's heads are neighbours."""

    family: ClassVar[str] = "rope"
    operator = staticmethod(qk_norm_rope)
    definition = staticmethod(oracle.qk_norm_rope)
    runs_on_ascend = False

    label: str
    tokens: int
    q_heads: int
    kv_heads: int
    size: int
    pairs: int
    sections: tuple[int, int, int] | None = None
    dtype: torch.dtype = torch.bfloat16
    gemma: bool = True
    ragged: bool = False
    by_token: bool = True
    block_size: int = 12
    index_dtype: torch.dtype = torch.int64

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        random, dtype, blocks = Random(device, seed), self.dtype, self.tokens // self.block_size + 2
        angles, axes = random.uniform(_POSITIONS, self.pairs) * 6.3, (3,) if self.sections else ()
        shape = (self.block_size, self.kv_heads) if self.by_token else (self.kv_heads, self.block_size)
        cache = random.normal(blocks, *shape, 2 * self.size, dtype=dtype)
        slots = torch.tensor(random.permutation(blocks * self.block_size), dtype=self.index_dtype, device=device)
        slots = slots[: self.tokens - self.ragged]
        if self.ragged:
            slots[1::3] = -1
        return {
            "qkv": random.normal(self.tokens, 2 * (self.q_heads + self.kv_heads) * self.size, dtype=dtype) * 2,
            "q_weight": random.normal(self.size, dtype=dtype) / 4 + (not self.gemma),
            "k_weight": random.normal(self.size, dtype=dtype) / 4 + (not self.gemma),
            "cos_sin": torch.cat([angles.cos(), angles.sin()], 1).to(dtype),
            "positions": random.integers(0, _POSITIONS, *axes, self.tokens + 1, dtype=self.index_dtype)[..., :-1],
            "kv_cache": cache.transpose(1, 2) if self.by_token else cache,
            "slots": slots,
            "eps": 0.25,
            "gemma": self.gemma,
            "mrope_section": self.sections,
            "backend": backend,
        }

    def compare(self, arguments: Arguments, result: Any, expected: Any) -> None:
        cache, size = arguments["kv_cache"], self.size
        require_close("the gates", result[1], expected[1])
        require_close("the cached values", cache[..., size:], expected[2][..., size:])
        self._require_close_heads("query", result[0], expected[0])
        self._require_close_heads("cached key", cache[..., :size], expected[2][..., :size])

    def _require_close_heads(self, name: str, got: Tensor, want: Tensor) -> None:
        """A head is rounded twice, and a turn may cancel most of a value. So each is held to its head's largest."""
        got, want = got.reshape(-1, self.size), want.reshape(-1, self.size)
        allowed = max(1.5 * torch.finfo(self.dtype).eps, 2e-6) * want.abs().amax(1, keepdim=True)
        if not (right := ((got.double() - want).abs() <= allowed).all(1)).all():
            raise Mismatch(f"{name} head {int((~right).nonzero()[0])} differs from the oracle's")
