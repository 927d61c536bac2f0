"""Turning a delta-rule call into launches of the GPU's kernels."""

import math
from dataclasses import replace
from typing import Any

import torch

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.sizes import TensorSpec
from tilestep._runtime.launch import Early, Fixed, Launch, Pointer, Wait, pointer
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target
from tilestep.recurrent.common.operands import VECTOR
from tilestep.recurrent.gated_delta.arguments import DeltaCall
from tilestep.recurrent.gated_delta.gpu.kernel_conv import delta_conv
from tilestep.recurrent.gated_delta.gpu.kernel_norm import delta_norm
from tilestep.recurrent.gated_delta.gpu.kernel_scan import delta_scan
from tilestep.recurrent.gated_delta.gpu.kernel_solve import NUM_SCALES, delta_solve
from tilestep.recurrent.gated_delta.gpu.kernel_update import delta_update
from tilestep.recurrent.gated_delta.gpu.operands import bind, bind_prefill, is_vectorizable, matrix
from tilestep.recurrent.gated_delta.tiles import MMA_ROWS, SIZES, DeltaShape, block_of

_CONV_TOKENS = 8  # No fewer than the longest history, so that only a sequence's first chunk reads its conv state.
_NORM_ELEMENTS = 4096
_SOLVE_REGISTERS = 168  # Three programs then share a core.
_SHORT_BATCH = 128  # Up to this many tokens, the norm's launch would cost the host more than more programs gain.
_SPAN = 1024  # The fewest tokens between two of the scan's reports.


def plan(call: DeltaCall, target: Target) -> Pipeline:
    """Plan the call, and compile the layer's other variants, so that no later size or layout compiles while serving."""
    pipeline, args = Pipeline(target, call.qkvz.device, call.static_weights), bind(call, target)
    shape = DeltaShape(call.weights._heads, call.qkvz.element_size())
    if call.is_update:
        pipeline.variants += [_update(call, shape, target, args, few) for few in (False, True)]
        programs = call.batch.num_seqs * (shape.heads.num_k_heads * shape.cluster(target))
        pipeline.add(pipeline.variants[bool(programs <= target.cores)])
        return pipeline
    heads, tokens, chunk = shape.heads, call.num_tokens, shape.chunk(target)
    dtype = torch.float32 if call.qkvz.dtype == torch.float32 else torch.bfloat16
    slices, most_few = ceil_div(heads.head_v_dim, shape.scan_rows("few", target)), shape.most_few_sequences(target)
    layouts = {False, heads.head_k_dim % VECTOR == 0 and heads.head_v_dim % VECTOR == 0}
    vectorized = True in layouts and is_vectorizable(call.qkvz) and is_vectorizable(call.out)
    # With many sequences a program of the scan may have whole heads. It then applies the norm too.
    fuses = True in layouts and shape.scan_rows("many", target) == block_of(heads.head_v_dim)
    few = bool(call.batch.num_seqs <= most_few) and not (fuses and vectorized and tokens <= _SHORT_BATCH)
    args |= {
        **bind_prefill(call, pipeline),
        "mixed_ptr": pipeline.scratch(dtype, tokens * heads.conv_dim),
        "squares_ptr": pipeline.scratch(dtype, tokens * (heads.num_v_heads * 2 * chunk)),
        "scales_ptr": pipeline.scratch(torch.float32, tokens * (heads.num_v_heads * NUM_SCALES.value)),
        "progress_ptr": pipeline.scratch(torch.int32, most_few * heads.num_v_heads * slices),
        "span": _SPAN if few else 0,
        "SLICES": slices,
        "CHUNK": chunk,
        "LEVELS": chunk.bit_length() - 1,
    }
    convs = {layout: _conv(call, target, args, layout) for layout in layouts}
    norms = {layout: _norm(call, args, layout) for layout in layouts}
    scans = {size: _scan(call, shape, size, target, args, fuses and size == "many") for size in SIZES}
    scan = scans["few" if few or (fuses and not vectorized) else "many"]
    pipeline.add(convs[vectorized], writes=[pointer(call.conv_states)])
    pipeline.add(_solve(call, args), writes=[pointer(call.out)])
    pipeline.add(scan)  # What it writes is for other sequences than the update's, and the norm follows its reports.
    pipeline.add(_update(call, shape, target, args))
    if not scan.args["FUSE_NORM"]:
        pipeline.add(norms[vectorized])
    first = pipeline.launches[0].wait
    pipeline.variants += [*(replace(conv, wait=first) for conv in convs.values()), *scans.values(), *norms.values()]
    return pipeline


def _update(call: DeltaCall, shape: DeltaShape, target: Target, args: dict[str, Any], few: bool = False) -> Launch:
    """Return the update's launch. If the programs are `few`, each has a core's registers and prefetches its state."""
    packed, tiles = call.query_start_loc is not None, shape.update_tiles(target)
    longest = call.max_query_len if call.is_update and packed else Fixed(1)
    args = {**args, "max_query_len": longest, "IN_PREFILL": not call.is_update, "PREFETCH": few and target.supports_pdl}
    args["CLUSTER"] = cluster = shape.cluster(target) if call.is_update else 1
    grid = (call.batch.num_segments * shape.heads.num_k_heads,)
    if call.is_update:
        hints = _pointers(call.state_indices, call.num_accepted_tokens) if args["PREFETCH"] else ()
        wait, early = Wait.BEFORE_TRIGGER, Early(racing=hints)
    else:
        wait, early = Wait.AFTER_TRIGGER, _beside_the_scan(call)
    # Where a program has several heads and drafts, spilling costs more than sharing a core gains.
    uncapped = few or (call.num_accepted_tokens is not None and cluster < shape.heads.group)
    registers = None if uncapped else tiles.registers
    return Launch(delta_update, grid, args, tiles.warps, wait=wait, early=early, registers=registers, cluster=cluster)


def _conv(call: DeltaCall, target: Target, args: dict[str, Any], vectorized: bool) -> Launch:
    heads, weight, warps = call.weights._heads, call.weights.conv_weight, 2
    lanes = VECTOR // 2 if call.qkvz.element_size() == 2 and weight.shape[1] <= 4 else VECTOR // 4
    channels = min(lanes * warps * target.warp_size, next_pow2(heads.conv_dim))
    packed_weight = weight.stride() == (weight.shape[1], 1)
    args = {
        **args,
        "qkvz": matrix(call.qkvz, vectorized),
        "BLOCK_D": channels,
        "BLOCK_T": _CONV_TOKENS,
        "THREAD_CHANNELS": max(channels // (warps * target.warp_size), 1) if vectorized and packed_weight else 1,
        "RUN": math.gcd(heads.head_k_dim, heads.head_v_dim, VECTOR),
    }
    grid = (call.batch.num_chunks(_CONV_TOKENS) * ceil_div(heads.conv_dim, channels),)
    return Launch(delta_conv, grid, args, warps, wait=Wait.BEFORE_TRIGGER)


def _solve(call: DeltaCall, args: dict[str, Any]) -> Launch:
    heads = call.weights._heads
    each = next(count for count in (2, 3, 1) if heads.group % count == 0)  # Four would spill.
    grid = (call.batch.num_chunks(args["CHUNK"]) * (heads.num_v_heads // each),)
    return Launch(delta_solve, grid, {**args, "HEADS": each}, wait=Wait.BEFORE_TRIGGER, registers=_SOLVE_REGISTERS)


def _scan(call: DeltaCall, shape: DeltaShape, size: str, target: Target, args: dict[str, Any], norms: bool) -> Launch:
    heads, tiles, rows = shape.heads, shape.scan_tiles(size, target), shape.scan_rows(size, target)
    grid = (call.batch.num_seqs * (heads.num_v_heads * ceil_div(heads.head_v_dim, rows)),)
    args = {**args, **_projection_and_result(call, norms), "SLICE_V": rows, "STAGES": tiles.stages, "FUSE_NORM": norms}
    # Programs of the norm would slow the scan, if they shared its cores.
    alone = size == "few" and rows == MMA_ROWS and target.supports_pdl
    return Launch(delta_scan, grid, args, 4 * tiles.groups, tiles.stages, Wait.BEFORE_TRIGGER, alone=alone)


def _norm(call: DeltaCall, args: dict[str, Any], vectorized: bool) -> Launch:
    heads = call.weights._heads
    tokens = min(_NORM_ELEMENTS // block_of(heads.head_v_dim), 64)
    args = {**args, **_projection_and_result(call, vectorized), "BLOCK_T": tokens}
    early = _beside_the_scan(call)._replace(racing=(args["mixed_ptr"], args["progress_ptr"]))
    grid = (call.batch.num_chunks(tokens) * heads.num_v_heads,)
    return Launch(delta_norm, grid, args, wait=Wait.BEFORE_TRIGGER, early=early)


def _beside_the_scan(call: DeltaCall) -> Early:
    """Declare every tensor as read early, since most programs of a prefill's last two launches never wait."""
    return Early(weights=_pointers(*call.weights._operands()), inputs=_pointers(*call))


def _pointers(*values: object) -> tuple[Pointer, ...]:
    return tuple(pointer(value) for value in values if isinstance(value, TensorSpec))


def _projection_and_result(call: DeltaCall, vectorized: bool) -> dict[str, Any]:
    return {"qkvz": matrix(call.qkvz, vectorized), "out": matrix(call.out, vectorized)}
