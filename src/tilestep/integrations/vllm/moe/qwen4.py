"""Qwen4's shared expert. On one rank vLLM runs it beside the MoE layer, where our block could not take it."""

from functools import wraps
from typing import Any

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.vllm import describe, symbols
from tilestep.integrations.vllm.settings import Settings


def install(settings: Settings, patches: Patches) -> None:
    """Make Qwen4 give its shared expert to the MoE layer, as it does on several ranks. Only a worker may call this."""
    if not symbols.PLACE_SHARED_EXPERT.exists:
        return
    base = symbols.QWEN_MOE_BLOCK.get()
    stock = base.__init__

    @wraps(stock)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        if symbols.QWEN4_MOE_BLOCK.is_class_of(self) and _is_worth_moving(settings):
            vars(self)[symbols.PLACE_SHARED_EXPERT.name.rpartition(".")[2]] = lambda engine: False
        stock(self, *arguments, **keywords)

    patches.set(base, "__init__", __init__)


def _is_worth_moving(settings: Settings) -> bool:
    engine = symbols.CURRENT_CONFIG.get()()
    try:
        describe.policy("moe", settings, engine.device_config.device).require(describe.moved_shared(engine))
    except Unsupported:
        return False
    return True
