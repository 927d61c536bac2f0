"""An operator as a torch op, which torch.compile keeps opaque. Eager calls do not go through it."""

from collections.abc import Callable, Collection, Sequence
from inspect import Parameter, Signature, isclass
from itertools import islice
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor

from tilestep._runtime.plans import Bundle

_library = torch.library.Library("tilestep", "DEF")
# An op takes only tensors and plain values, so a Bundle becomes the four arguments that its `_pack` returns.
_PACKED = {"key": str, "tensors": Sequence[Tensor | None], "integers": Sequence[int], "floats": Sequence[float]}
_ABSENT = "absent"  # The key of an optional Bundle that is None.


class TorchOp:
    """Defines `torch.ops.tilestep.NAME` from the annotations of a call type. The op writes the `written` tensors."""

    def __init__(self, name: str, call_type: Any, written: Collection[str], run: Callable[[Any], object]) -> None:
        hints, parameters = get_type_hints(call_type), {}
        self._bundles = [_bundle_type(hint) for hint in hints.values()]
        for (field, hint), bundle in zip(hints.items(), self._bundles, strict=True):
            if bundle is None:
                parameters[field] = Tensor | None if field in written else hint
            else:
                parameters.update({f"{field}_{part}": kind for part, kind in _PACKED.items()})

        def implementation(*arguments: Any) -> None:
            rest = iter(arguments)
            run(
                call_type._make(_unpack(bundle, *islice(rest, 4)) if bundle else next(rest) for bundle in self._bundles)
            )

        declared = [Parameter(field, Parameter.POSITIONAL_OR_KEYWORD, annotation=t) for field, t in parameters.items()]
        implementation.__signature__ = Signature(declared, return_annotation=None)  # type: ignore[attr-defined]
        _library.define(name + torch.library.infer_schema(implementation, mutates_args=written))
        _library.impl(name, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tilestep::{name}", lambda *arguments: None, lib=_library)
        self._op = getattr(torch.ops.tilestep, name).default

    def trace(self, values: Sequence[Any]) -> None:
        """Record a call, whose outputs are already allocated, in the graph that torch.compile is building."""
        arguments: list[Any] = []
        for value, bundle in zip(values, self._bundles, strict=True):
            if bundle is None:
                arguments.append(value)
            else:
                arguments.extend((_ABSENT, [], [], []) if value is None else value._pack())
        self._op(*arguments)


def _bundle_type(hint: Any) -> type[Bundle] | None:
    return next((kind for kind in get_args(hint) or [hint] if isclass(kind) and issubclass(kind, Bundle)), None)


def _unpack(bundle: type[Bundle], key: str, *rest: Any) -> Bundle | None:
    return None if key == _ABSENT else bundle._unpack(key, *rest)
