"""Serving a drafter's head."""

from functools import lru_cache

from torch import Tensor

from tilestep._runtime.operator import planning
from tilestep.integrations.common.layers import DraftHeadLayer
from tilestep.integrations.common.policy import Policy
from tilestep.linear.shortlist.api import shortlist_logits
from tilestep.linear.shortlist.head import ShortlistHead


class DraftHead:
    """Build it from the loaded weight, once the policy has taken the head. That compiles every size."""

    def __init__(self, weight: Tensor, layer: DraftHeadLayer, policy: Policy) -> None:
        self.serves = lru_cache(lambda tokens: policy.refusal(layer, tokens) is None)
        self._head, self._backend = ShortlistHead.quantize(weight), policy.backend
        with planning():
            self.run(weight.new_empty(1, weight.shape[1]))

    def refresh(self, weight: Tensor) -> None:
        """Follow a reload. Until then the drafts may be poor, but the target model still verifies each."""
        self._head = self._head._replace(weight=weight.detach())
        self._head.refresh()

    def run(self, x: Tensor) -> Tensor:
        return shortlist_logits(x, self._head, backend=self._backend)
