"""Switching the parts on in a worker, once vLLM Ascend has patched vLLM and chosen its device."""

import logging
from collections.abc import Collection
from typing import Any

from tilestep._core.extras import release
from tilestep.integrations.common.counts_socket import publish
from tilestep.integrations.common.patches import Patches, SymbolMismatch
from tilestep.integrations.common.self_check import SelfCheck
from tilestep.integrations.common.summary import summarize
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.vllm_ascend import symbols
from tilestep.integrations.vllm_ascend.conv import Conv
from tilestep.integrations.vllm_ascend.moe import Moe
from tilestep.integrations.vllm_ascend.part import Part
from tilestep.integrations.vllm_ascend.slots import Slots

PARTS: dict[str, type[Part]] = {"conv": Conv, "slots": Slots, "moe": Moe}
_CHIPS = ("A2", "A3")


def start(named: Collection[str], tally: Tally, logger: logging.Logger, patches: Patches) -> None:
    """Install the `named` parts. If one does not fit, this raises SymbolMismatch with nothing replaced."""
    off = {name: "it is not offered on an NPU" for name in named if name not in PARTS}
    wanted = [name for name in PARTS if name in named]
    if mismatches := symbols.TABLE.mismatches(set(wanted), set(), late=False):
        heading = f"tilestep supports vLLM Ascend {symbols.SUPPORTED}, and these parts do not fit the installed one:"
        lines = [f"  {name}: {reason}" for name, reason in mismatches.items()]
        raise SymbolMismatch("\n".join((heading, *lines, "Install that release, or take them out of TILESTEP_VLLM.")))
    if (chip := symbols.CHIP.get()().name) not in _CHIPS:
        logger.warning("tilestep leaves everything to vLLM: its kernels are for an A2 or an A3, and this is %s", chip)
        return
    if release(version := symbols.VERSION.get()) != release(symbols.SUPPORTED):
        logger.warning("tilestep supports vLLM Ascend %s, not %s, although the names fit", symbols.SUPPORTED, version)
    check, before = SelfCheck(tally.engine, logger), tally.snapshot()
    parts = [PARTS[name](tally, check) for name in wanted]

    def take_layers(worker: Any) -> None:
        nonlocal before
        for part in parts:
            part.take_layers(worker.vllm_config.compilation_config.static_forward_context.values(), worker.model_runner)
        logger.log(*summarize(tally, before, f"Ascend {version}", wanted, off, named))
        publish(f"vLLM worker of rank {worker.rank}", tally.snapshot, logger)
        before = tally.snapshot()

    for part in parts:
        part.install(patches)
    patches.after(symbols.WORKER.get(), "initialize_from_config", take_layers)
