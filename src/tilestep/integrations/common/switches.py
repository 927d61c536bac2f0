"""The environment variables that switch an engine's adapter on."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from tilestep._core.checks import SWITCH_WORDS

BACKENDS = ("torch", "triton")


class Switches(NamedTuple):
    parts: tuple[str, ...] = ()
    named: tuple[str, ...] = ()  # The parts that were asked for by their own names, and not through `all`.
    backend: str | None = None


def read_switches(variable: str, backend_variable: str, parts: Sequence[str], even_if_off: bool = False) -> Switches:
    """Read `variable`, which names some of `parts`, and the back end. With `even_if_off`, off counts as `all`."""
    text, backend = os.environ.get(variable, ""), os.environ.get(backend_variable) or None
    words = {word.strip() for word in text.lower().split(",")}
    if (is_on := SWITCH_WORDS.get(text.strip().lower())) is not None:
        if not (is_on or even_if_off):
            return Switches()
        words = {"all"}
    if words.difference(parts, ["all"]):
        raise ValueError(f'{variable} is {text!r}; expected "all", or some of {", ".join(parts)} joined by commas')
    if backend not in (None, *BACKENDS):
        raise ValueError(f"{backend_variable} is {backend!r}; expected {' or '.join(BACKENDS)}")
    named = tuple(filter(words.__contains__, parts))
    return Switches(tuple(parts) if "all" in words else named, named, backend)
