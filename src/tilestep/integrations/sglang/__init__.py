"""The SGLang plugin. It does nothing unless TILESTEP_SGLANG is set, and importing it imports no SGLang."""

from tilestep.integrations.sglang.plugin import UnsupportedSglang, register
from tilestep.integrations.sglang.scope import counts

__all__ = ["UnsupportedSglang", "counts", "register"]
