"""The matmul steps for NVFP4. The sums are kept at 2**-9 of their size, so that one multiply unpacks and scales."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep._device.e4m3 import widen
from tilestep.formats.gpu import kernel_nibbles
from tilestep.formats.gpu.kernel_nibbles import locate_rows, unpack_e2m1


@triton.jit
def _locate(weights: tl.tuple, expert_id: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    second_scales = tl.load(locate_rows(weights, expert_id, rows, 2)[0])
    return locate_rows(weights, expert_id, rows, 0), (locate_rows(weights, expert_id, rows, 1),), second_scales


@triton.jit
def _widen(tiles: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    scales = widen(tiles[1]).to(tl.float32) * 2.0 ** (126 - 9)
    return unpack_e2m1(tiles[0], (scales.to(tl.int32, bitcast=True) >> 16).to(tl.int16), FORMAT), 1.0


@triton.jit
def _finish(acc: tl.tensor, expert: tl.tuple) -> tl.tensor:
    return acc * (expert[2].to(tl.float32) * 2.0**9)[:, None]


STEPS = replace(kernel_nibbles.STEPS, locate=_locate, widen=_widen, finish=_finish)
