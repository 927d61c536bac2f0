"""Cases for the screened head."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep.harness.cases import Arguments, Case, Mismatch, Random, require_close
from tilestep.linear.screen.api import screened_logits
from tilestep.linear.screen.head import ScreenedHead


@dataclass(frozen=True)
class ScreenCase(Case):
    """A call of `screened_logits`. Each token has `rivals` for its best row, which int8 cannot tell from that."""

    family: ClassVar[str] = "linear"
    runs_on_ascend = False

    label: str
    tokens: int
    hidden: int
    vocabulary: int
    top_k: int = 1
    dtype: torch.dtype = torch.bfloat16
    rivals: int = 3

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        random = Random(device, seed)
        weight = random.normal(self.vocabulary, self.hidden, dtype=self.dtype)
        weight *= ((random.uniform(self.vocabulary, 1) + 1) / self.hidden**0.5).to(self.dtype)
        x = random.normal(self.tokens, self.hidden)
        if self.rivals:
            rows = random.integers(0, self.vocabulary, self.tokens, self.rivals, dtype=torch.int64)
            # They lie far enough apart for sums in fp32 to order them.
            places = random.uniform(self.tokens, self.rivals, 1).argsort(1)
            logits = self.hidden**0.5 * (1 + places / 30000)
            x = (torch.linalg.pinv(weight[rows].float()) @ logits)[..., 0]
        head = ScreenedHead.quantize(weight)._asdict()
        return {"x": x.to(self.dtype), **head, "top_k": self.top_k, "backend": backend}

    def run(self, arguments: Arguments) -> Tensor:
        head = ScreenedHead(arguments["weight"], arguments["codes"], arguments["scales"], arguments["radii"])
        options = {"out": arguments.get("out"), "backend": arguments["backend"]}
        return screened_logits(arguments["x"], head, arguments["top_k"], **options)

    def expected(self, arguments: Arguments) -> Tensor:
        return torch.cat([arguments["x"].double() @ rows.double().t() for rows in arguments["weight"].split(8192)], 1)

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        x, weight, top_k = arguments["x"].double(), arguments["weight"], min(self.top_k, self.vocabulary)
        rounding = torch.finfo(self.dtype).eps / 2 + 1e-6
        sums = 1e-6 * self.hidden**0.5  # What an fp32 sum may lose, where a row's length is about 1 and x's values too.
        for name, logits in (("the exact head's", expected), ("our", result)):
            best = logits.topk(top_k).indices
            require_close(f"{name} best logits", result.gather(1, best), expected.gather(1, best), rounding, sums)
        # Each weight is within half a step of its code, and x's own rounding is far finer.
        allowed = x.abs().sum(1, keepdim=True) * weight.abs().amax(1).double() / 250
        if not ((result - expected).abs() <= allowed + rounding * expected.abs()).all():
            raise Mismatch("a logit is further from the exact one than int8 explains")
