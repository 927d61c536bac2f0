"""This process's log and counts, and what every part knows of the model that is being loaded."""

import logging
from collections.abc import Hashable
from typing import Any

import torch

from tilestep._runtime.target import kernel_target
from tilestep.integrations.common.policy import Card, Policy
from tilestep.integrations.common.self_check import SelfCheck
from tilestep.integrations.common.switches import Switches, read_switches
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.sglang import obstacles, symbols

logger = logging.getLogger("sglang.tilestep")
tally = Tally("SGLang", logger=logger)
counts = tally.snapshot
# Two roundings to FP8 differ by about 6%, and a tensor that is read in the wrong order by over 50%.
TOLERANCE = 0.15


def read_settings(even_if_off: bool = False) -> Switches:
    return read_switches("TILESTEP_SGLANG", "TILESTEP_SGLANG_BACKEND", obstacles.PARTS, even_if_off)


def policy_on(card: Card, backend: str | None, flags: Any) -> Policy:
    invariant = "--enable-deterministic-inference" if flags.enable_deterministic_inference else None
    return Policy(engine="SGLang", card=card, backend=backend, force=backend is not None, batch_invariant=invariant)


class Scope:
    """One model runner, which holds a target model or a drafter."""

    def __init__(self, runner: Any, backend: str | None) -> None:
        self.flags, self.config = symbols.RESOLVED.get()(runner.server_args), runner.model_config.hf_config
        self.check = SelfCheck(tally.engine, logger)
        self.checked: set[Hashable] = set()  # The kinds of 4-bit experts that the self-check has seen.
        self._device, self._backend = runner.device, backend

    def policy(self) -> Policy:
        """Raises Unsupported if our kernels cannot run on the device at all."""
        device = torch.empty(0, device=self._device).device
        return policy_on(Card(device.type, kernel_target(self._backend, device)), self._backend, self.flags)

    def obstacle(self, *parts: str) -> str | None:
        return obstacles.of_flags(self.flags, *parts) if symbols.PLATFORM.get().is_cuda() else obstacles.OTHER_DEVICE
