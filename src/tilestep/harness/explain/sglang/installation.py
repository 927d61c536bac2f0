"""What `tilestep info` says of the installed SGLang."""

import importlib.metadata
import importlib.util

from tilestep.integrations.sglang.obstacles import PARTS
from tilestep.integrations.sglang.symbols import SUPPORTED, TABLE


def describe_sglang() -> dict[str, str]:
    """SGLang's version and, for each part, whether it fits. This imports SGLang, and replaces nothing in it."""
    supports = f"tilestep supports SGLang {SUPPORTED}"
    if importlib.util.find_spec("sglang") is None:
        return {"sglang": f"not installed; {supports}"}
    version = importlib.metadata.version("sglang")
    reasons = TABLE.mismatches(set(PARTS), set(), late=True) | TABLE.mismatches(set(PARTS), set(), late=False)
    fits = {f"  {part}": f"does not fit: {reasons[part]}" if part in reasons else "fits" for part in PARTS}
    return {"sglang": version if version == SUPPORTED else f"{version}; {supports}", **fits}
