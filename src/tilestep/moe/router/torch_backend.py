"""This is the router in plain PyTorch."""

import torch
from torch import Tensor

from tilestep.moe.router.router import Router


@torch.no_grad()
def route(x: Tensor, router: Router, active_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the ids as int64, and the weights."""
    logits = project(x, router.weight)
    if router.bias is not None:
        logits += router.bias
    scores = logits.softmax(1) if router.scoring == "softmax" else logits.sigmoid_()
    choices = scores if router.correction_bias is None else scores + router.correction_bias
    if router._groups == 1:
        ids = _best(choices, router.top_k)
    else:
        candidates = _experts_of_best_groups(choices, router)
        ids = candidates.gather(1, _best(choices.gather(1, candidates), router.top_k))
    weights = scores.gather(1, ids)
    if router.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    unordered = choices.isnan().any(1, keepdim=True)
    ids = torch.where(unordered, torch.arange(router.top_k, device=x.device), ids)
    weights.mul_(router.scale).masked_fill_(unordered, torch.nan)
    if active_mask is None:
        return ids, weights
    return ids.where(active_mask[:, None], -1), weights.where(active_mask[:, None], 0)


def project(x: Tensor, weight: Tensor) -> Tensor:
    """Return x . weight^T in fp32. With `out`, it stays so under autocast."""
    x = x.float()
    return torch.mm(x, weight.float().t(), out=x.new_empty(0))


def _best(values: Tensor, count: int) -> Tensor:
    """Return the places of each row's largest values. `topk` would break ties in no fixed way."""
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def _experts_of_best_groups(choices: Tensor, router: Router) -> Tensor:
    """Return the experts of each token's kept groups, in rising order."""
    size = router.num_experts // router.num_groups
    grouped = choices.unflatten(1, (router.num_groups, size))
    group_scores = grouped.amax(2) if router.correction_bias is None else grouped.topk(2).values.sum(2)
    groups = _best(group_scores, router.topk_groups).sort(1).values
    return (groups[:, :, None] * size + torch.arange(size, device=choices.device)).flatten(1)
