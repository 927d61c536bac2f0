"""The plugin's environment variables."""

import os
from dataclasses import dataclass

PARTS = ("conv", "slots", "moe")
BACKENDS = ("torch", "triton")
_OFF = ("", "0", "none")


@dataclass(frozen=True)
class Settings:
    parts: tuple[str, ...] = ()
    backend: str | None = None
    force_w8a8: bool = False  # Serve weight-only int8 experts too, by quantising their activations.


def read_settings() -> Settings:
    given = os.environ.get("TILESTEP_VLLM", "")
    if given.strip().lower() in _OFF:
        return Settings()
    names = {name.strip() for name in given.lower().split(",")}
    if not names <= {*PARTS, "all"}:
        raise ValueError(f'TILESTEP_VLLM is {given!r}; expected "all", or some of {", ".join(PARTS)} joined by commas')
    backend = os.environ.get("TILESTEP_VLLM_BACKEND") or None
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"TILESTEP_VLLM_BACKEND is {backend!r}; expected {' or '.join(BACKENDS)}")
    force = os.environ.get("TILESTEP_VLLM_FORCE_W8A8") or "0"
    if force not in ("0", "1"):
        raise ValueError(f"TILESTEP_VLLM_FORCE_W8A8 is {force!r}; expected 0 or 1")
    return Settings(tuple(part for part in PARTS if names & {part, "all"}), backend, force == "1")
