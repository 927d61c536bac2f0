"""Cases for the drafts' head."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep.harness.cases import Arguments, Case, Mismatch, Random, require_close
from tilestep.linear.shortlist.api import shortlist_logits
from tilestep.linear.shortlist.head import ShortlistHead

_ROUGH_DEVIATIONS = 7  # No rough logit of a case is further off than this, in standard deviations of its rounding.


@dataclass(frozen=True)
class HeadCase(Case):
    """A call of `shortlist_logits`. Each token has rivals for its best row, which 4 bits cannot tell from that."""

    family: ClassVar[str] = "linear"
    runs_on_ascend = False

    label: str
    tokens: int
    hidden: int
    vocabulary: int
    dtype: torch.dtype = torch.bfloat16
    rivals: int = 3

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        random = Random(device, seed)
        weight = random.normal(self.vocabulary, self.hidden, dtype=self.dtype)
        weight *= ((random.uniform(self.vocabulary, 1) + 1) / self.hidden**0.5).to(self.dtype)
        rows = random.integers(0, self.vocabulary, self.tokens, self.rivals, dtype=torch.int64)
        logits = self.hidden**0.5 * (1 + random.uniform(self.tokens, self.rivals, 1) / 100)
        x = (torch.linalg.pinv(weight[rows].float()) @ logits)[..., 0]
        return {"x": x.to(self.dtype), **ShortlistHead.quantize(weight)._asdict(), "backend": backend}

    def run(self, arguments: Arguments) -> Tensor:
        head = ShortlistHead(arguments["weight"], arguments["codes"], arguments["scales"])
        return shortlist_logits(arguments["x"], head, out=arguments.get("out"), backend=arguments["backend"])

    def expected(self, arguments: Arguments) -> Tensor:
        return torch.cat([arguments["x"].double() @ rows.double().t() for rows in arguments["weight"].split(8192)], 1)

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        rounding = max(torch.finfo(self.dtype).eps, 1e-5)
        for name, logits in (("the exact head's", expected), ("our", result)):
            best = logits.argmax(1, keepdim=True)
            require_close(f"{name} best logit", result.gather(1, best), expected.gather(1, best), rounding)
        steps = arguments["weight"].abs().amax(1).double() / 7
        allowed = _ROUGH_DEVIATIONS * arguments["x"].double().norm(dim=1, keepdim=True) * steps / 12**0.5
        if not ((result - expected).abs() <= allowed + rounding * expected.abs()).all():
            raise Mismatch("a logit is further from the exact one than 4 bits explain")
