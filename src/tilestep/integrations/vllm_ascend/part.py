"""What the adapter's three parts have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from torch import Tensor

from tilestep._runtime.target import kernel_target
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.policy import Card, Policy
from tilestep.integrations.common.self_check import SelfCheck
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.vllm_ascend import symbols

BACKEND = "ascend"


class Part(ABC):
    """One worker's `conv`, `slots` or `moe`. It serves nothing that has not passed the self-check."""

    def __init__(self, tally: Tally, check: SelfCheck) -> None:
        self.tally, self.check = tally, check

    @abstractmethod
    def install(self, patches: Patches) -> None:
        """Put our hooks in. No weight is loaded yet."""

    @abstractmethod
    def take_layers(self, layers: Collection[Any], runner: Any) -> None:
        """Check and count the model's layers. Their weights and caches exist, and no request has run yet."""


def policy_for(tensor: Tensor) -> Policy:
    """The policy on this tensor's device. A part is on only if it was named, so speed is no reason to refuse."""
    card = Card("npu", kernel_target(BACKEND, tensor.device))
    invariant = symbols.BATCH_INVARIANT.name if symbols.BATCH_INVARIANT.get() else None
    return Policy(engine="vLLM", card=card, backend=BACKEND, force=True, batch_invariant=invariant)
