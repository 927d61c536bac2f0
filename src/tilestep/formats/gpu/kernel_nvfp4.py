"""The matmul steps for NVFP4. The sums are kept at 2**-9 of their size, so that one multiply unpacks and scales."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep._device.e4m3 import widen
from tilestep.formats.gpu import kernel_nibbles
from tilestep.formats.gpu.kernel_nibbles import dot_e2m1, locate_rows


@triton.jit
def _locate(weights: tl.tuple, expert_id: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    second_scales = tl.load(locate_rows(weights, expert_id, rows, 2)[0])
    return locate_rows(weights, expert_id, rows, 0), (locate_rows(weights, expert_id, rows, 1),), second_scales


@triton.jit
def _dot(acc: tl.tensor, tiles: tl.tuple, inputs: tl.tensor, input_scales: None, FORMAT: tl.constexpr) -> tl.tensor:
    scales = widen(tiles[1]).to(tl.float32) * 2.0 ** (126 - 9)
    return dot_e2m1(acc, tiles[0], (scales.to(tl.int32, bitcast=True) >> 16).to(tl.int16), inputs, FORMAT)


@triton.jit
def _finish(acc: tl.tensor, expert: tl.tuple) -> tl.tensor:
    return acc * (expert[2].to(tl.float32) * 2.0**9)[:, None]


STEPS = replace(kernel_nibbles.STEPS, locate=_locate, dot=_dot, finish=_finish)
