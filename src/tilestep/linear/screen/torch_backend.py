"""`screened_logits` in plain PyTorch. It widens the codes in every call, so it is slower than the exact head."""

from typing import Any

import torch
from torch import Tensor

_ROWS_AT_ONCE = 8192


@torch.no_grad()
def run(call: Any) -> None:
    x, out = call.x.float(), call.out
    if not len(x):
        return
    rough = torch.cat([x @ codes.float().t() for codes in call.codes.split(_ROWS_AT_ONCE)], 1).mul_(call.scales)
    out.copy_(rough)
    for token, listed in enumerate(rows_in_doubt(x, rough, call.radii, call.top_k, out.dtype)):
        out[token, listed] = (call.weight[listed].float() @ x[token]).to(out.dtype)


def rows_in_doubt(x: Tensor, rough: Tensor, radii: Tensor, top_k: int, dtype: torch.dtype) -> Tensor:
    """Mark the rough logits that could reach a token's `top_k` largest, once all are rounded to `dtype`."""
    bounds, limits = x.norm(dim=1, keepdim=True) * radii, torch.finfo(dtype)
    floor = (rough - bounds).nan_to_num(-torch.inf).topk(min(top_k, rough.shape[1])).values[:, -1:]
    rounding = limits.eps * (rough.abs() + bounds + floor.abs() + limits.smallest_normal)
    return ~(rough + bounds + rounding < floor)
