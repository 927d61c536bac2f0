"""Cases for the MoE block with its add and its norm."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilestep.harness.cases import Arguments, Random, for_oracle, require_close
from tilestep.harness.families.block import oracle
from tilestep.harness.families.block.cases import BlockCase
from tilestep.harness.families.linear.oracle import norm_linear
from tilestep.harness.families.moe.cases import require_close_tokens
from tilestep.harness.families.moe.oracle import moe
from tilestep.moe.normed.api import norm_moe_block

NORM = ("x", "residual", "norm_weight", "eps", "gemma")
_NEAR_TIE = 5e-3  # A value of the norm may round the other way in x's dtype, which moves the logits by less than this.


@dataclass(frozen=True)
class NormedCase(BlockCase):
    """A call of `norm_moe_block`."""

    gemma: bool = True
    padded: bool = False

    @property
    def runs_on_ascend(self) -> bool:
        return False

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        arguments, random = super().arguments(device, backend, seed), Random(device, seed + 2)
        arguments["residual"] = random.normal(self.tokens, self.hidden, dtype=self.dtype) / 2
        arguments.update(norm_weight=random.normal(self.hidden, dtype=self.dtype) / 4 + (not self.gemma))
        arguments.update(eps=0.25, gemma=self.gemma)
        while len(doubtful := (oracle.route(normed(arguments)[0], arguments["router"]).margins < _NEAR_TIE).nonzero()):
            arguments["residual"][doubtful[:, 0]] = random.normal(len(doubtful), self.hidden, dtype=self.dtype) / 2
        if self.padded:
            arguments["padding_mask"] = torch.arange(self.tokens, device=device) % 3 == 1
        return arguments

    def run(self, arguments: Arguments) -> tuple[Tensor, Tensor]:
        return norm_moe_block(**arguments)

    def expected(self, arguments: Arguments) -> tuple[Tensor, Tensor]:
        """A token that is padding gets only the shared expert."""
        layer = {name: value for name, value in for_oracle(arguments).items() if name not in NORM}
        (x, total), padding = normed(arguments), layer.pop("padding_mask", None)
        ids, weights, _ = oracle.route(x, layer.pop("router"), None if padding is None else ~padding)
        if (gate := layer.pop("shared_gate", None)) is not None:
            layer["shared_weight"] = (x.double() @ gate.double().flatten()).sigmoid()
        return moe(x, topk_ids=ids, topk_weights=weights, **layer)[0], total

    def compare(self, arguments: Arguments, result: Any, expected: Any) -> None:
        require_close("the sum", result[1], expected[1])
        require_close_tokens(result[0], expected[0], *self.formats)


def normed(arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The oracle's norm, rounded to x's dtype, and the sum."""
    rows, total = norm_linear(**{name: arguments[name] for name in NORM})
    return rows.to(arguments["x"].dtype), total
