"""What comes before a projection, stored in FP8 for an engine's own matmul. Only the plugins call this."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._core.intmath import round_up
from tilestep._core.sizes import exact
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.launch import Fixed, Wait, pointer, stride_of
from tilestep._runtime.operator import Implementation, Operator
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.rows import has_fast_rows, packed_like, rows_of
from tilestep._runtime.target import Target, gpu_target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.formats.inputs import E4M3, InputFormat
from tilestep.linear import torch_backend
from tilestep.linear.arguments import check_inputs

FORMAT = InputFormat(E4M3, 128)
_SCALES_ALIGNMENT = 4  # Hopper's copy engine reads columns that start on a multiple of 16 bytes.
_ROWS = ("x", "residual", "gate", "residual_out", "floats", "codes")


class _Call(NamedTuple):
    """It has the fields of a `LinearCall` that come before the projections. The operator allocates the last four."""

    x: Tensor
    residual: Tensor | None
    gate: Tensor | None
    norm_weight: Tensor | None
    eps: float
    gemma: bool
    swiglu: bool
    keeps_floats: bool
    static_weights: bool
    backend: str | None
    residual_out: Any = None
    floats: Any = None
    codes: Any = None
    scales: Any = None


@dataclass(frozen=True)
class Fp8InputsTiles(Tiles):
    """A thread has so many `values`. Without a norm, a program has up to `block` of a token's."""

    values: int = tile_field(8, 64)
    block: int = tile_field(128, 8192)


def fp8_inputs(
    x: Tensor,
    norm_weight: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    gemma: bool = False,
    swiglu: bool = False,
    gate: Tensor | None = None,
    keeps_floats: bool = False,
    static_weights: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Return what `norm_linear` would project: as codes, their scales, and with `keeps_floats` in x's dtype too.

    The last result is x + residual. The scales are [tokens, inputs / 128], by columns, as DeepGEMM takes them.
    """
    total, floats, codes, scales = _operator(_Call(
        x=x, residual=residual, gate=gate, norm_weight=norm_weight, eps=eps, gemma=gemma, swiglu=swiglu,
        keeps_floats=keeps_floats, static_weights=static_weights, backend=backend,
    ))  # fmt: skip
    return codes, scales, floats, x if residual is None else total


def _width(call: Any) -> int:
    return call.x.shape[1] // (1 + call.swiglu)


def _new_scales(call: Any) -> Tensor:
    tokens, groups = len(call.x), FORMAT.groups(_width(call))
    return call.x.new_empty((groups, round_up(tokens, _SCALES_ALIGNMENT)), dtype=torch.float32).t()[:tokens]


@torch.no_grad()
def _run_in_torch(call: Any) -> None:
    rows = torch_backend.inputs_of(call)
    for out, result in zip((call.codes, call.scales, call.floats), (*FORMAT.quantize(rows), rows), strict=True):
        if out is not None:
            out.copy_(result)


def _plan(call: Any) -> Implementation:
    hidden = check_inputs(call)
    if (target := gpu_target("fp8_inputs", call.backend, call.x.device)) is None:
        return _run_in_torch
    if not all(has_fast_rows(rows) for name in _ROWS if (rows := getattr(call, name)) is not None):
        raise Unsupported("our FP8 inputs need contiguous rows")
    return _plan_launch(call, hidden, target)


def _plan_launch(call: Any, hidden: int, target: Target) -> Pipeline:
    from tilestep.linear.gpu.inputs import Copy, inputs_launch, norm_launch  # It imports Triton.

    tiles = tuned_or(Fp8InputsTiles(16, 4096), TunedKey(target.name, "fp8-inputs", f"inputs={exact(hidden)}"))
    copies = [Copy(*rows_of(call.codes), pointer(call.scales), Fixed(FORMAT.group_size), stride_of(call.scales, 1))]
    copies += [Copy(*rows_of(call.floats))] if call.keeps_floats else []
    if call.norm_weight is None and call.residual is None:
        launch = inputs_launch(call, copies, exact(hidden), target, Wait.BEFORE_TRIGGER, tiles.block)
        block = launch.args["BLOCK"]
    else:
        launch = norm_launch(call, copies, target, Wait.BEFORE_TRIGGER)
        block = launch.args["norm"].BLOCK.value
    pipeline = Pipeline(target, call.x.device, call.static_weights)
    pipeline.add(replace(launch, warps=min(max(block // (tiles.values * target.warp_size), 1), 16)))
    return pipeline


_OUTPUTS: dict[str, Any] = {
    "residual_out": lambda call: None if call.residual is None else packed_like(call.x),
    "floats": lambda call: call.x.new_empty((len(call.x), _width(call))) if call.keeps_floats else None,
    "codes": lambda call: call.x.new_empty((len(call.x), _width(call)), dtype=E4M3),
    "scales": _new_scales,
}
_operator = Operator(_Call, plan=_plan, varying=(*_ROWS, "scales"), outputs=_OUTPUTS)
