"""fp32 products for the "torch" back end. Each matmul is given its `out`, so autocast leaves it alone."""

import math

import torch
from torch import Tensor

_ROWS_APART = 2  # Up to this many rows, a CPU does little better than to take them one by one.
_FEW_ROWS = 64
# The weights that are widened at a time. On a CPU they then stay in the cache, and fewer would cost more in calls.
_CPU_BLOCK, _DEVICE_BLOCK = 2**20, 2**26


def float_matmul(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    """Store rows x weight^T in `out`, in the form that is fastest for so many rows on an AVX2 CPU."""
    (count, k), n = rows.shape, weight.shape[0]
    if not rows.is_cpu or count > _FEW_ROWS:
        torch.mm(rows, weight.t(), out=out)
    elif count > _ROWS_APART:
        out.copy_(torch.mm(weight, rows.t(), out=rows.new_empty(0)).t())
    elif (threads := math.gcd(n, torch.get_num_threads())) == 1:
        for row, place in zip(rows.unbind(), out.unbind(), strict=True):
            torch.mv(weight, row, out=place)
    else:
        # BLAS may give so thin a product to one thread, which then waits for weights that the others have just widened.
        slices = weight.view(threads, -1, k).mT
        products = torch.bmm(rows.expand(threads, count, k), slices, out=rows.new_empty(0))
        out.view(count, threads, -1).copy_(products.transpose(0, 1))


def new_spare(rows: Tensor, n: int, k: int) -> Tensor:
    """Scratch for `widened_matmul`, with a weight of [n, k]."""
    block = max((_CPU_BLOCK if rows.is_cpu else _DEVICE_BLOCK) // k, 1)
    return rows.new_empty((min(block, n), k), dtype=torch.float32)


def widened_matmul(rows: Tensor, weight: Tensor, out: Tensor, spare: Tensor) -> Tensor:
    """Multiply in fp32. The weight is widened a block of rows at a time into `spare`, which stays in a CPU's cache."""
    rows, step = rows.float(), spare.shape[0]
    if weight.dtype == spare.dtype and weight.is_contiguous():
        float_matmul(rows, weight, out)
    elif weight.shape[0] == step:
        float_matmul(rows, spare.copy_(weight), out)
    else:
        for block, place in zip(weight.split(step), out.split(step, 1), strict=True):
            float_matmul(rows, spare[: block.shape[0]].copy_(block), place)
    return out
