"""The GPU's kernels take their arguments in these groups. Triton for Ascend has no tuples, so its kernels cannot."""

from typing import NamedTuple

from tilestep._runtime.launch import Fixed, Multiple, Pointer, Typed


class TokenArgs(NamedTuple):
    """`quantize_token` reads a row of x, and writes its codes and scales. The pointers are None if nothing does."""

    x_ptr: Pointer | None
    quantized_ptr: Pointer | None
    scales_ptr: Pointer | None
    x_stride: int | Multiple
    HIDDEN: Fixed
    GROUP_SIZE: Fixed
    HIDDEN_BLOCK: Fixed


class ListArgs(NamedTuple):
    """The grouping fills in the tile list, and each expert's count unless `counts_stride` is negative."""

    tiles_ptr: Pointer
    tile_routes_ptr: Pointer
    counts_ptr: Pointer
    max_tiles: Typed
    counts_stride: int
    EXPERTS_BLOCK: Fixed
    BLOCK_M: Fixed


class LoopArgs(NamedTuple):
    """These constants shape the loop of `multiply_tile` over the K inputs."""

    K: Fixed
    INPUT_GROUP_SIZE: Fixed
    BLOCK_K: Fixed
    PREFETCH_STEPS: Fixed
    LOOP_STAGES: Fixed
    UNROLL: Fixed
