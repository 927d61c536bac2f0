"""What the log says once a worker has loaded its model: how many layers each part serves, and why not the others."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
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
}


def serves_nothing(now: Counts) -> bool:
    """Every model has slots, and they gain too little to count, unless they are all that was switched on."""
    layers = {part: now[entry]["served"] for part, (entry, *_) in _ENTRIES.items() if entry in now}
    return not any(served for part, served in layers.items() if part != "slots" or len(layers) == 1)


def summarize(
    tally: Tally, before: Counts, version: str, on: Collection[str], off: Mapping[str, str], named: Collection[str]
) -> tuple[int, str]:
    """The log's level and text for what was counted since `before`, in this `version` of the engine.

    It is a warning if a part is `off`, could have served and serves nothing, or was `named` and has no layer.
    """
    loaded = {entry: _since(before.get(entry), count) for entry, count in tally.snapshot().items()}
    lines, warns = [], bool(off) or serves_nothing(loaded)
    for part, entries in _ENTRIES.items():
        if part in off:
            lines.append(f"  {part}: off, since {off[part]}")
        elif part in on:
            kinds = {what: loaded[entry] for entry, what in entries.items() if entry in loaded}
            kinds = {what: count for what, count in kinds.items() if count["served"] or count["reasons"]}
            shares = [f"{n['served']} of {n['served'] + n['reasons'].total()} {what}" for what, n in kinds.items()]
            lines.append(f"  {part}: {', '.join(shares) or 'no layer of this model needs it'}")
            for what, count in kinds.items():
                lines += [f"    {n} {what} left to {tally.engine}: {reason}" for reason, n in count["reasons"].items()]
            warns |= not all(count["served"] for count in kinds.values()) or (part in named and not kinds)
    heading = f"tilestep {__version__} in {tally.engine} {version} serves{' nothing' * serves_nothing(loaded)}:"
    return logging.WARNING if warns else logging.INFO, "\n".join((heading, *lines))


def _since(before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> dict[str, Any]:
    before = before or {"served": 0, "reasons": {}}
    return {"served": now["served"] - before["served"], "reasons": Counter(now["reasons"]) - Counter(before["reasons"])}
