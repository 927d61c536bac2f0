"""`shortlist_logits` in plain PyTorch. It unpacks the codes in every call, so it is slower than the exact head."""

from typing import Any

import torch

from tilestep.linear.shortlist.head import CODE_POWER, DEVIATIONS

_ROWS_AT_ONCE = 8192


@torch.no_grad()
def run(call: Any) -> None:
    x, out = call.x.float(), call.out
    if not len(x):
        return
    step = x.abs().amax(1, keepdim=True) / 127
    rounded = (x / step).nan_to_num(0, 0, 0).round()
    products = [rounded @ torch.cat([c >> 4, c << 4 >> 4], 1).float().t() for c in call.codes.split(_ROWS_AT_ONCE)]
    rough = torch.cat(products, 1).mul_(call.scales).mul_(step)
    noise = ((x.square().sum(1, keepdim=True) + CODE_POWER * x.shape[1] * step.square()) / 12).sqrt()
    margins = DEVIATIONS * noise * call.scales
    out.copy_(rough)
    stored = out.float()
    highest = stored + stored.abs() * torch.finfo(out.dtype).eps + margins
    for token, listed in enumerate(highest > (rough - margins).amax(1, keepdim=True)):
        out[token, listed] = (call.weight[listed].float() @ x[token]).to(out.dtype)
