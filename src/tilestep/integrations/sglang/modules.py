"""Reading the weights of SGLang's modules where they lie, and calling a module with some of its members replaced."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.formats import format_of
from tilestep.formats.base import WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.integrations.common.symbols import Symbol
from tilestep.integrations.sglang import obstacles, symbols


def method_of(module: Any) -> Any:
    return module.scheme or module.quant_method


def plain_format(module: Any, name: str, known: Sequence[Symbol], what: str) -> WeightFormat:
    """The format of the weight `name`. Raises Unsupported, calling the module `what`, if it is in a kernel's order."""
    method = method_of(module)
    if not any(kind.is_class_of(method) for kind in known) or any(getattr(method, f, None) for f in symbols.REORDERS):
        raise Unsupported(obstacles.OWN_LAYOUT.format(what))
    if not getattr(method, "input_symmetric", True):
        raise Unsupported(f"the checkpoint gives the inputs of {what} zero points, and our int8 has none")
    return format_of(getattr(module, name), getattr(method, "weight_block_size", None))


def tensors_of(module: Any, name: str, format: WeightFormat) -> list[Tensor]:
    """A weight, as [..., outputs, inputs], and its scales if it has any. Ask at each call: a reload brings new ones."""
    weight = getattr(module, name)
    weight = weight if weight.stride(-1) == 1 else weight.mT
    if format.name == "float":
        return [weight]
    scale = getattr(module, f"{name}_scale_inv", None)
    scale = getattr(module, f"{name}_scale") if scale is None else scale
    if not isinstance(format, Fp8Block):  # There may be one for the whole matrix.
        scale = scale.reshape(*weight.shape[:-2], -1).expand(weight.shape[:-1])
    return [weight, scale]


def without_projections(module: Any, *names: str) -> Any:
    """A twin of the module in which these linear layers hand on their input, so that it runs what lies between them."""
    twin = copy.copy(module)
    vars(twin).update(dict.fromkeys(names, lambda x: (x, None)))
    return twin
