"""This process's log and counts."""

import logging
from typing import Any

from tilestep.integrations.common.tally import Tally

# A child of vLLM's logger, so that it shares that one's handlers and level in every process.
logger = logging.getLogger("vllm.tilestep")
tally = Tally("vLLM", logger=logger)


def counts() -> dict[str, dict[str, Any]]:
    """For each operator that is switched on, this process's "served" and "declined" counts and its "reasons".

    Python calls are counted: the replays of a CUDA graph and the runs of compiled code are not.
    """
    return tally.snapshot()
