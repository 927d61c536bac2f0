"""Serving a model's own head, for steps that sample from its few best logits."""

from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._runtime.operator import planning
from tilestep.integrations.common.layers import HeadLayer
from tilestep.integrations.common.policy import Policy
from tilestep.integrations.common.self_check import noise
from tilestep.linear.screen.api import screened_logits
from tilestep.linear.screen.head import ScreenedHead

_CHECKED_TOP_K = 20
_LARGE_LOGIT = 64  # A cap on the logits would show at this size.


class Head:
    """Build it from the loaded weight, once the policy has taken the head. That compiles every size."""

    def __init__(self, weight: Tensor, layer: HeadLayer, policy: Policy) -> None:
        self.serves = lru_cache(lambda tokens: policy.refusal(layer, tokens) is None)
        self._head, self._backend = ScreenedHead.quantize(weight, backend=policy.backend), policy.backend
        with planning():
            self.run(weight.new_empty(1, weight.shape[1]), 1)

    def refresh(self, weight: Tensor) -> None:
        """Follow a change of the weight. Until then, the best logits may be missed."""
        self._head = self._head._replace(weight=weight.detach())
        self._head.refresh(backend=self._backend)

    def run(self, x: Tensor, top_k: int) -> Tensor:
        return screened_logits(x, self._head, top_k, backend=self._backend)

    def prove(self, engines: Callable[[Tensor], Tensor]) -> None:
        """Raise Unsupported unless the engine's logits are a plain product with the weight, and our best are its."""
        weight = self._head.weight
        x = noise(3, weight.shape[1], like=weight, seed=0)
        x = (x.float() * (_LARGE_LOGIT / F.linear(x, weight).float().abs().max().clamp(min=0.01))).to(x.dtype)
        theirs, top_k = engines(x), min(_CHECKED_TOP_K, len(weight))
        if not _agree(theirs, F.linear(x, weight)):
            raise Unsupported("the model does more to its logits than multiply by its head")
        best = theirs.topk(top_k)
        ours = self.run(x, top_k)
        if not (_agree(ours.gather(1, best.indices), best.values) and _agree(ours.topk(top_k).values, best.values)):
            raise Unsupported("our best logits differ from the engine's")


def _agree(got: Tensor, want: Tensor) -> bool:
    """Whether they differ by no more than the rounding of the largest logit."""
    allowed = _LARGE_LOGIT * max(torch.finfo(want.dtype).eps, 1e-5)
    return (got.shape, got.dtype) == (want.shape, want.dtype) and bool(((got - want).abs() <= allowed).all())
