"""The plugin's environment variables."""

import os
from dataclasses import dataclass

from tilestep._core.checks import env_flag
from tilestep.integrations.common.switches import read_switches
from tilestep.moe.parallel.selector import resolve_mode

PARTS = ("conv", "slots", "moe", "gdn", "layer", "draft", "quant", "router", "rope", "attention", "head", "step")


@dataclass(frozen=True)
class Settings:
    parts: tuple[str, ...] = ()
    backend: str | None = None
    force_w8a8: bool = False  # Serve weight-only int8 and FP8 experts too, by quantising their activations.
    fused_mode: int = 0  # If not 0, we also exchange the tokens under data and expert parallelism.
    named: tuple[str, ...] = ()  # The parts that were asked for by their own names, and not through `all`.
    self_check: bool = True
    calibrate: bool | None = None  # If it is None, the policy goes by the card.
    cache: str | None = None  # The folder for what calibration finds, in place of one in vLLM's cache.


def read_settings(even_if_off: bool = False) -> Settings:
    """With `even_if_off`, a plugin that is switched off is taken to be on with `all`."""
    parts, named, backend = read_switches("TILESTEP_VLLM", "TILESTEP_VLLM_BACKEND", PARTS, even_if_off)
    if not parts:
        return Settings()
    return Settings(
        parts, backend, env_flag("TILESTEP_VLLM_FORCE_W8A8"), resolve_mode(None), named,
        self_check=_switch("TILESTEP_VLLM_SELF_CHECK") is not False, calibrate=_switch("TILESTEP_VLLM_CALIBRATE"),
        cache=os.environ.get("TILESTEP_VLLM_CACHE") or None,
    )  # fmt: skip


def _switch(name: str) -> bool | None:
    """None if the variable is unset or empty."""
    return env_flag(name) if os.environ.get(name, "").strip() else None
