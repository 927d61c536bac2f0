"""What an adapter served, what it handed back to its engine, and why."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.rehearsal import is_rehearsing

_SIZES = re.compile(r"\b\d+\b")


class Tally:
    """A tally keeps counts by operator. It refers to no layer, so that a model is freed as soon as it is dropped.

    Nothing is counted while torch.compile traces. Its graph would be guarded on the count, and compiled for each call.
    """

    def __init__(self, engine: str, operators: Iterable[str] = (), logger: logging.Logger | None = None) -> None:
        self.served: Counter[str] = Counter(dict.fromkeys(operators, 0))
        self.handed_back: Counter[str] = Counter()  # By reason, for all operators together.
        self._reasons: dict[str, Counter[str]] = {}
        self._first_wordings: dict[str, str] = {}
        self.engine, self._logger = engine, logger

    def watch(self, *operators: str) -> None:
        """List these operators in the counts, even if they are never called."""
        self.served.update(dict.fromkeys(operators, 0))

    def serve(self, operator: str) -> None:
        if torch.compiler.is_dynamo_compiling() or is_rehearsing():
            return
        if self._logger and not self.served[operator]:
            self._logger.info("tilestep is serving %s", operator)
        self.served[operator] += 1

    def hand_back(self, operator: str, reason: str, level: int = logging.WARNING) -> None:
        if torch.compiler.is_dynamo_compiling() or is_rehearsing():
            return
        # Reasons that differ only in their sizes are one reason, or every new batch would add a line to the log.
        self._count(operator, self._first_wordings.setdefault(_SIZES.sub("#", reason), reason), level)

    def _count(self, operator: str, reason: str, level: int) -> None:
        reasons = self._reasons.setdefault(operator, Counter())
        self.watch(operator)
        if self._logger and reason not in reasons:
            self._logger.log(level, "tilestep leaves %s to %s: %s", operator, self.engine, reason)
        reasons[reason] += 1
        self.handed_back[reason] += 1

    def take_back(self, operator: str, reason: str) -> None:
        """Hand back a layer that was counted as served. The caller has logged why."""
        self.served[operator] -= 1
        self._count(operator, reason, logging.DEBUG)

    def attempt(self, operator: str, ours: Callable[[], Any], level: int = logging.WARNING) -> Any:
        """Return what `ours` returns, or None if it raises Unsupported and the engine must serve the call itself."""
        try:
            result = ours()
        except Unsupported as error:
            self.hand_back(operator, str(error), level)
            return None
        self.serve(operator)
        return result

    def snapshot(self) -> dict[str, dict[str, Any]]:
        """Another thread may call this while calls are counted, so it works on copies."""
        reasons = {operator: dict(each) for operator, each in dict(self._reasons).items()}
        return {
            operator: {"served": served, "declined": sum((why := reasons.get(operator, {})).values()), "reasons": why}
            for operator, served in dict(self.served).items()
        }
