"""The public functions for a residual add, a norm and its projections."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported, UnsupportedType
from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.rows import has_fast_rows, packed_like
from tilestep._runtime.target import gpu_target
from tilestep.linear import torch_backend
from tilestep.linear.arguments import OUTPUTS, LinearCall, check_linear, listed_projections
from tilestep.linear.projection import Projection, Projections

_DESTINATIONS = ("residual_out", *OUTPUTS)
_INPUTS = ("x", "residual", "gate")
_ROWS = (*_INPUTS, *_DESTINATIONS)


def norm_linear(
    x: Tensor,
    projections: Sequence[Projection],
    norm_weight: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    gemma: bool = False,
    swiglu: bool = False,
    gate: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
    residual_out: Tensor | None = None,
    static_weights: bool = False,
    backend: str | None = None,
) -> tuple[list[Tensor], Tensor]:
    """`add_rms_norm`, and then up to four projections of its result: in one launch for one token.

    Returns each projection's result, [tokens, outputs] in x's dtype, and the sum x + residual. With no `norm_weight`,
    the sum is projected as it is. It is made for the batches of a decode step, of up to about 64 tokens.
    `static_weights` covers the projections, with their scales and biases, and `norm_weight`.

    With `swiglu`, x is the result of a gate and up projection, [tokens, 2 x inputs], and takes no add and no norm. The
    SiLU of its first half times its second half is projected, after it is rounded to x's dtype. With a `gate` of x's
    shape, as after a gated attention, the same holds for x times the sigmoid of that.
    """
    each = listed_projections(projections)
    if out is not None and not isinstance(out, (list, tuple)):
        raise UnsupportedType(f"out must be a list with a tensor for each projection, got {type(out).__name__}")
    if out is not None and len(out) != len(each):
        raise Unsupported(f"out has {len(out)} entries; expected one for each of the {len(each)} projections")
    given: Any = {"residual_out": residual_out, **dict(zip(OUTPUTS[: len(out or ())], out or (), strict=True))}
    total, *outputs = _operator(LinearCall(
        x=x, projections=Projections(each), norm_weight=norm_weight, residual=residual, eps=eps, gemma=gemma,
        swiglu=swiglu, gate=gate, static_weights=static_weights, backend=backend, **given,
    ))  # fmt: skip
    return outputs[: len(each)], x if residual is None else total


def add_rms_norm(
    x: Tensor,
    norm_weight: Tensor,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    gemma: bool = False,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    static_weights: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The RMS norm of h = x + residual, [tokens, hidden], and h itself, which is x if there is no residual.

    The norm is h / sqrt(mean(h^2) + eps) * norm_weight, or with `gemma` times 1 + norm_weight, as in Qwen3.5. It is
    worked out in fp32 from h in x's dtype. No destination may overlap x or `residual`.

    `static_weights` promises that no kernel which may still be running writes `norm_weight`. A GPU can then load it
    while the kernel before the call ends.
    """
    total, normed, *_ = _operator(LinearCall(
        x=x, projections=Projections(()), norm_weight=norm_weight, residual=residual, eps=eps, gemma=gemma, out=out,
        residual_out=residual_out, static_weights=static_weights, backend=backend,
    ))  # fmt: skip
    return normed, x if residual is None else total


def _new_sum(call: LinearCall) -> Any:
    return None if call.residual is None else packed_like(call.x)


def _new_output(index: int, call: LinearCall) -> Any:
    each = call.projections.each
    if index < len(each):
        return call.x.new_empty((call.x.size(0), each[index].out_features))
    return packed_like(call.x) if index == 0 else None


def _plan(call: LinearCall) -> Implementation:
    if (target := gpu_target("norm_linear or add_rms_norm", call.backend, call.x.device)) is None:
        return torch_backend.norm_linear
    if not all(getattr(call, name) is None or has_fast_rows(getattr(call, name)) for name in _ROWS):
        return _run_packed
    from tilestep.linear.gpu.launcher import plan

    return plan(call, target)


@torch.no_grad()
def _run_packed(call: LinearCall) -> None:
    """Pass activations of an odd layout through contiguous copies, so that a layer needs only one set of kernels."""
    given = {name: rows for name in _INPUTS if (rows := getattr(call, name)) is not None}
    packed: Any = {name: packed_like(rows).copy_(rows) for name, rows in given.items()} | dict.fromkeys(_DESTINATIONS)
    for name, result in zip(_DESTINATIONS, _operator(call._replace(**packed)), strict=True):
        if result is not None:
            getattr(call, name).detach().copy_(result)


_operator = Operator(
    LinearCall,
    name="norm_linear",
    check=check_linear,
    plan=_plan,
    varying=_ROWS,
    outputs={"residual_out": _new_sum, **{name: partial(_new_output, index) for index, name in enumerate(OUTPUTS)}},
    mutated=_DESTINATIONS,
)
