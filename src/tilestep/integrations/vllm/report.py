"""What `tilestep info` says of the installed vLLM."""

import importlib.util

from tilestep.integrations.common.patches import SymbolMismatch
from tilestep.integrations.vllm.plugin import find_mismatches, on_ascend, unknown_device
from tilestep.integrations.vllm.releases import describe_supported, installed_version, is_supported
from tilestep.integrations.vllm.settings import PARTS, read_settings


def describe_installation() -> dict[str, str]:
    """vLLM's version and, for each part, whether it fits. This imports vLLM, and replaces nothing in it."""
    if importlib.util.find_spec("vllm") is None:
        return {"vllm": f"not installed; {describe_supported()}"}
    try:
        version = installed_version()
    except SymbolMismatch as error:
        return {"vllm": str(error)}
    lines = {"vllm": version if is_supported(version) else f"{version}; {describe_supported()}"}
    if on_ascend():
        return {**lines, "  parts": "conv, slots and moe, by name; on an NPU, a worker checks them as it starts"}
    if device := unknown_device():
        return {**lines, "  parts": f"none, since vLLM has found {device}"}
    settings = read_settings()
    mismatches = find_mismatches(list(PARTS), settings, late=True) | find_mismatches(list(PARTS), settings)
    return lines | {
        f"  {part}": f"does not fit: {mismatches[part]}" if part in mismatches else "fits" for part in PARTS
    }
