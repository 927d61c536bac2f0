"""What this process served, what it handed back to vLLM, and why."""

import logging
import re
from collections import Counter
from typing import Any

import torch

from tilestep._core.checks import checking_values
from tilestep._core.files import FileError

# A child of vLLM's logger, so that it shares that one's handlers and level in every process.
logger = logging.getLogger("vllm.tilestep")

# What an operator raises, before it writes anything, for a call that it does not take.
REFUSALS = (ValueError, TypeError)
_SIZES = re.compile(r"\b\d+\b")
_tallies: dict[str, "Tally"] = {}


class Tally:
    """The counts of one operator."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.served = 0
        self._declined: Counter[str] = Counter()
        self._first_wordings: dict[str, str] = {}

    def serve(self) -> None:
        # Traced code must not read the count, or each new value would compile it again.
        if torch.compiler.is_compiling():
            return
        if not self.served:
            logger.info("tilestep is serving %s", self.name)
        self.served += 1

    def decline(self, reason: str) -> None:
        if torch.compiler.is_compiling():
            return
        # Reasons that differ only in their sizes are one reason, or every new batch would add a line to the log.
        first = self._first_wordings.setdefault(_SIZES.sub("#", reason), reason)
        if first not in self._declined:
            logger.warning("tilestep leaves %s to vLLM: %s", self.name, reason)
        self._declined[first] += 1

    def refused(self, error: Exception) -> None:
        """Decline for an operator's error. A bad file is raised, and so is anything under value checks."""
        if isinstance(error, FileError) or checking_values():
            raise error
        self.decline(str(error))

    def snapshot(self) -> dict[str, Any]:
        return {"served": self.served, "declined": self._declined.total(), "reasons": dict(self._declined)}


def tally(name: str) -> Tally:
    return _tallies.setdefault(name, Tally(name))


def counts() -> dict[str, dict[str, Any]]:
    """For each operator that is switched on, this process's "served" and "declined" counts and its "reasons".

    Python calls are counted: the replays of a CUDA graph and the runs of compiled code are not.
    """
    return {name: entry.snapshot() for name, entry in _tallies.items()}
