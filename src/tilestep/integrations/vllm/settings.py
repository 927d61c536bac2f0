"""The plugin's environment variables."""

import os
from dataclasses import dataclass

from tilestep._core.checks import SWITCH_WORDS, env_flag
from tilestep.moe.parallel.selector import resolve_mode

PARTS = ("conv", "slots", "moe", "gdn", "layer", "draft")
BACKENDS = ("torch", "triton")


@dataclass(frozen=True)
class Settings:
    parts: tuple[str, ...] = ()
    backend: str | None = None
    force_w8a8: bool = False  # Serve weight-only int8 and FP8 experts too, by quantising their activations.
    fused_mode: int = 0  # If not 0, we also exchange the tokens under data and expert parallelism.
    named: tuple[str, ...] = ()  # The parts that were asked for by their own names, and not through `all`.
    self_check: bool = True


def read_settings(even_if_off: bool = False) -> Settings:
    """With `even_if_off`, a plugin that is switched off is taken to be on with `all`."""
    given = os.environ.get("TILESTEP_VLLM", "")
    switch = SWITCH_WORDS.get(given.strip().lower())
    if switch is False and not even_if_off:
        return Settings()
    names = {"all"} if switch is not None else {name.strip() for name in given.lower().split(",")}
    if not names <= {*PARTS, "all"}:
        raise ValueError(f'TILESTEP_VLLM is {given!r}; expected "all", or some of {", ".join(PARTS)} joined by commas')
    backend = os.environ.get("TILESTEP_VLLM_BACKEND") or None
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"TILESTEP_VLLM_BACKEND is {backend!r}; expected {' or '.join(BACKENDS)}")
    force = env_flag("TILESTEP_VLLM_FORCE_W8A8")
    named = tuple(part for part in PARTS if part in names)
    parts = PARTS if "all" in names else named
    return Settings(parts, backend, force, resolve_mode(None), named, _switch("SELF_CHECK") is not False)


def _switch(word: str) -> bool | None:
    """None if the variable is unset or empty."""
    name = f"TILESTEP_VLLM_{word}"
    return env_flag(name) if os.environ.get(name, "").strip() else None
