"""What the log says once a worker has loaded its model: how many layers each part serves, and why not the others."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tilestep._core.version import __version__
from tilestep.integrations.common.tally import Tally

Counts = Mapping[str, Mapping[str, Any]]

# For each part, the entries of the counts that say what it took at loading. The first is that of its layers.
_ENTRIES = {
    "conv": {"conv_layers": "layers"},
    "slots": {"slot_layers": "layers"},
    "moe": {"moe_layers": "layers", "moe_blocks": "whole blocks", "dispatch_layers": "exchanges"},
    "gdn": {"gdn_layers": "layers"},
    "layer": {"decoder_layers": "layers", "layer_projections": "projections"},
    "draft": {"draft_heads": "heads"},
    "quant": {"quant_layers": "layers"},
    "router": {"normed_blocks": "layers"},
    "rope": {"rope_layers": "layers"},
    "attention": {"attention_layers": "layers"},
    "head": {"screened_heads": "heads"},
    "step": {"step_runners": "model runners"},
}
_EXTRAS = ("quant", "router", "rope", "attention", "head", "step")  # Many ordinary engines leave these to vLLM.
_NONE: Mapping[str, Any] = {"served": 0, "reasons": {}}


def layer_entry(part: str) -> str:
    return next(iter(_ENTRIES[part]))


def serves_nothing(now: Counts) -> bool:
    """Every model has slots, and they gain too little to count, unless they are all that was switched on."""
    layers = {part: now[entry]["served"] for part, (entry, *_) in _ENTRIES.items() if entry in now}
    return not any(served for part, served in layers.items() if part != "slots" or len(layers) == 1)


def summarize(
    tally: Tally, before: Counts, version: str, on: Collection[str], off: Mapping[str, str], named: Collection[str]
) -> tuple[int, str]:
    """The log's level and text for what was counted since `before`, in this `version` of the engine.

    It is a warning if a part is `off`, could have served and serves nothing, or was `named` and has no layer.
    Unless it was named, one of the extras may serve nothing.
    """
    loaded = {entry: _since(before.get(entry), count) for entry, count in tally.snapshot().items()}
    warns = bool(off) or serves_nothing(loaded)
    for part in on:
        kinds = _kinds(loaded, part)
        if part in named or part not in _EXTRAS:
            warns |= not all(count["served"] for count in kinds.values()) or (part in named and not kinds)
    heading = f"tilestep {__version__} in {tally.engine} {version} serves{' nothing' * serves_nothing(loaded)}:"
    lines = describe_parts(loaded, tally.engine, on, off)
    return logging.WARNING if warns else logging.INFO, "\n".join((heading, *lines))


def describe_parts(loaded: Counts, engine: str, on: Collection[str], off: Mapping[str, str]) -> Iterator[str]:
    """A line for each part, and one under it for each reason."""
    for part in _ENTRIES:
        if part in off:
            yield f"  {part}: off, since {off[part]}"
        elif part in on:
            kinds = _kinds(loaded, part)
            shares = [f"{count['served']} of {_total(count)} {what}" for what, count in kinds.items()]
            yield f"  {part}: {', '.join(shares) or 'no layer of this model needs it'}"
            for what, count in kinds.items():
                yield from (f"    {n} {what} left to {engine}: {reason}" for reason, n in count["reasons"].items())


def shares_of(loaded: Counts, on: Collection[str]) -> dict[str, dict[str, Any]]:
    """The same for a program. A part's whole blocks, exchanges and projections have keys of their own within it."""

    def share(count: Mapping[str, Any]) -> dict[str, Any]:
        return {"served": count["served"], "layers": _total(count), "reasons": sorted(count["reasons"])}

    parts = {}
    for part in filter(on.__contains__, _ENTRIES):
        entry, first = layer_entry(part), _ENTRIES[part][layer_entry(part)]
        others = {what.split()[-1]: share(count) for what, count in _kinds(loaded, part).items() if what != first}
        parts[part] = share(loaded.get(entry, _NONE)) | others
    return parts


def _kinds(loaded: Counts, part: str) -> dict[str, Mapping[str, Any]]:
    return {what: loaded[entry] for entry, what in _ENTRIES[part].items() if _total(loaded.get(entry, _NONE))}


def _total(count: Mapping[str, Any]) -> int:
    return count["served"] + sum(count["reasons"].values())


def _since(before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> dict[str, Any]:
    before = before or _NONE
    return {"served": now["served"] - before["served"], "reasons": Counter(now["reasons"]) - Counter(before["reasons"])}
