"""The arguments of `norm_linear` and `add_rms_norm`, and what makes them valid."""

from typing import Any, NamedTuple

from torch import Tensor

from tilestep._core.checks import (
    FLOATS,
    MAX_COUNT,
    Unsupported,
    UnsupportedType,
    check_flag,
    check_int,
    check_optional,
    check_positive,
    check_tensor,
    dtype_name,
)
from tilestep.linear.projection import MAX_INPUTS, Projection, Projections

MAX_PROJECTIONS = 4


class LinearCall(NamedTuple):
    """A call of `norm_linear` or, with no projections, `add_rms_norm`. The operator allocates outputs that are None."""

    x: Tensor
    residual: Tensor | None
    norm_weight: Tensor | None
    eps: float
    gemma: bool
    backend: str | None
    projections: Projections
    residual_out: Tensor | None = None
    out: Tensor | None = None
    out_1: Tensor | None = None
    out_2: Tensor | None = None
    out_3: Tensor | None = None
    static_weights: bool = False
    swiglu: bool = False
    gate: Tensor | None = None

    @property
    def outputs(self) -> tuple[Any, ...]:
        return (self.out, self.out_1, self.out_2, self.out_3)[: max(len(self.projections.each), 1)]


OUTPUTS = ("out", "out_1", "out_2", "out_3")


def listed_projections(projections: object) -> list[Projection]:
    if not isinstance(projections, (list, tuple)):
        raise UnsupportedType(f"projections must be a list of Projection, got {type(projections).__name__}")
    for each in projections:
        if not isinstance(each, Projection):
            raise UnsupportedType(f"projections must hold only Projection, got {type(each).__name__}")
    if not 1 <= len(projections) <= MAX_PROJECTIONS:
        raise Unsupported(f"projections has {len(projections)} entries; expected 1 to {MAX_PROJECTIONS}")
    return list(projections)


def check_linear(call: LinearCall) -> None:
    x, each = call.x, call.projections.each
    hidden = check_inputs(call)
    if not each:
        check_tensor("norm_weight", call.norm_weight, FLOATS, (hidden,), device=x.device)
    for index, projection in enumerate(each):
        _check_projection(f"projections[{index}]", projection, x, hidden)
    widths = [projection.out_features for projection in each] or [hidden]
    for index, (out, width) in enumerate(zip(call.outputs, widths, strict=True)):
        check_optional(f"out[{index}]" if each else "out", out, (x.dtype,), (x.shape[0], width), device=x.device)


def check_inputs(call: LinearCall) -> int:
    """Check all that comes before the projections, and return the number of their inputs."""
    x = call.x
    check_tensor("x", x, FLOATS, ("tokens", "hidden"))
    tokens, hidden = x.shape
    check_int("the number of tokens", tokens, 0, MAX_COUNT)
    check_flag("swiglu", call.swiglu)
    if call.swiglu:
        if call.residual is not None or call.norm_weight is not None:
            raise Unsupported(
                "swiglu is set, and so is residual or norm_weight; it takes the place of the add and the norm"
            )
        if hidden % 2:
            raise Unsupported(f"x has {hidden} columns; with swiglu, expected a gate half and an up half")
        hidden //= 2
    check_int("the hidden size", hidden, 1, MAX_INPUTS)
    check_optional("gate", call.gate, (x.dtype,), x.shape, device=x.device)
    if call.gate is not None and (call.swiglu or call.residual is not None or call.norm_weight is not None):
        raise Unsupported("gate is given, and so is swiglu, residual or norm_weight; it takes the place of those")
    check_optional("residual", call.residual, (x.dtype,), x.shape, device=x.device)
    if call.residual is None and call.residual_out is not None:
        raise Unsupported("residual_out is given, but there is no residual; the sum is then x itself")
    check_optional("residual_out", call.residual_out, (x.dtype,), x.shape, device=x.device)
    check_optional("norm_weight", call.norm_weight, FLOATS, (hidden,), device=x.device)
    check_flag("gemma", call.gemma)
    check_flag("static_weights", call.static_weights)
    check_positive("eps", call.eps)
    return hidden


def _check_projection(name: str, projection: Projection, x: Tensor, hidden: int) -> None:
    projection._check(f"{name}.")
    if projection.device != x.device:
        raise Unsupported(f"{name} is on {projection.device}; expected {x.device}, where x is")
    if projection.in_features != hidden:
        whose = "x" if hidden == x.shape[1] else "each half of x"
        raise Unsupported(f"{name} has {projection.in_features} inputs; expected {hidden}, as {whose} has")
    if (dtype := projection._format.activation_dtype(projection.weight)) not in (None, x.dtype):
        raise UnsupportedType(f"{name} has dtype {dtype_name(dtype or x.dtype)}; expected x's, {dtype_name(x.dtype)}")
