"""Our conv beside vLLM's, on a layer's weights and with states of each side's own."""

from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.contest import Contest, Pair, Size
from tilestep.integrations.common.self_check import noise
from tilestep.integrations.vllm import conv


def served_convs(layers: Iterable[Any]) -> list[Any]:
    """The convs of these layers that we serve, and whose weights lie as [channels, 1, width]."""
    convs = [module for layer in conv.callers(layers) for module in conv.convs_of(layer)] if conv.sides else []
    return [each for each in convs if hasattr(each, "weight") and each.weight.dim() == 3 and each.weight.size(1) == 1]


class ConvContest(Contest):
    name = "the conv"

    def __init__(self, module: Any) -> None:
        self._weight, self._bias = module.weight[:, 0], module.bias
        channels, width = self._weight.shape
        self.kind = f"{channels} channels, {width} wide, in {str(self._weight.dtype).removeprefix('torch.')}"

    def pair(self, size: Size, seed: int) -> Pair:
        weight, bias, (channels, width) = self._weight, self._bias, self._weight.shape
        x, requests = noise(size.tokens, channels, like=weight, seed=seed), 1 if size.is_prefill else size.tokens
        lines = torch.arange(1, 1 + requests, dtype=torch.int32, device=x.device)  # Line 0 is the null one.
        starts, resumes = lines.new_tensor([0, size.tokens]), lines > 0
        plan = SimpleNamespace(**conv.launch_plan(starts)) if size.is_prefill else None

        def run(function: conv.Function, states: Tensor) -> list[Tensor]:
            if size.is_prefill:
                return [function(x.t(), weight, bias, states, starts, lines, resumes, metadata=plan).t()]
            return [function(x.clone(), states, weight, bias, "silu", lines)]

        ours, theirs = (
            partial(run, function, noise(1 + requests, width - 1, channels, like=weight, seed=seed).mT)
            for function in conv.sides[conv.PREFILL if size.is_prefill else conv.UPDATE]
        )
        return Pair(ours, theirs, passes=2)

    def hand_back(self, reason: str) -> None:
        conv.refusals.append(reason)
