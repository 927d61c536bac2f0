"""The formats in which SGLang holds float, int8 and FP8 weights."""

from collections.abc import Sequence
from typing import Any

from tilestep._core.checks import Unsupported
from tilestep.formats import format_of
from tilestep.formats.base import WeightFormat
from tilestep.integrations.common.symbols import Symbol
from tilestep.integrations.sglang import obstacles, symbols


def method_of(module: Any) -> Any:
    return module.scheme or module.quant_method


def plain_format(module: Any, name: str, known: Sequence[Symbol], what: str) -> WeightFormat:
    """The format of the weight `name`. Raises Unsupported, calling the module `what`, if it is in a kernel's order."""
    method = method_of(module)
    is_known = any(kind.is_class_of(method) for kind in known) and getattr(method, "input_symmetric", True)
    if not is_known or any(getattr(method, field, None) for field in symbols.REORDERS):
        raise Unsupported(obstacles.OWN_LAYOUT.format(what))
    return format_of(getattr(module, name), getattr(method, "weight_block_size", None))
