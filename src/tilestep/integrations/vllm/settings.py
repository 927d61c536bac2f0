"""The plugin's environment variables."""

import os
from dataclasses import dataclass
from typing import Any

from tilestep._core.checks import SWITCH_WORDS, env_flag
from tilestep.moe.parallel.selector import resolve_mode

PARTS = ("conv", "slots", "moe", "gdn", "layer")
BACKENDS = ("torch", "triton")


@dataclass(frozen=True)
class Settings:
    parts: tuple[str, ...] = ()
    backend: str | None = None
    force_w8a8: bool = False  # Serve weight-only int8 and FP8 experts too, by quantising their activations.
    fused_mode: int = 0  # If not 0, we also exchange the tokens under data and expert parallelism.
    named: tuple[str, ...] = ()  # The parts that were asked for by their own names, and not through `all`.


def read_settings() -> Settings:
    given = os.environ.get("TILESTEP_VLLM", "")
    switch = SWITCH_WORDS.get(given.strip().lower())
    if switch is False:
        return Settings()
    names = {"all"} if switch else {name.strip() for name in given.lower().split(",")}
    if not names <= {*PARTS, "all"}:
        raise ValueError(f'TILESTEP_VLLM is {given!r}; expected "all", or some of {", ".join(PARTS)} joined by commas')
    backend = os.environ.get("TILESTEP_VLLM_BACKEND") or None
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"TILESTEP_VLLM_BACKEND is {backend!r}; expected {' or '.join(BACKENDS)}")
    force = env_flag("TILESTEP_VLLM_FORCE_W8A8")
    named = tuple(part for part in PARTS if part in names)
    return Settings(PARTS if "all" in names else named, backend, force, resolve_mode(None), named)


def monokernel_refusal(engine: Any) -> str | None:
    """With that flag, a model may build a decode step of its own from its layers' weights and kernels."""
    return "--monokernel is set" if engine.kernel_config.monokernel else None


def on_request(what: str, on_cpu: bool) -> str:
    """Why something stays with vLLM until the user names a back end."""
    backend = "torch" if on_cpu else "triton"
    return f"our {what} is not known to be faster than vLLM's; TILESTEP_VLLM_BACKEND={backend} serves it"
