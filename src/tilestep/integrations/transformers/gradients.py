"""The operators have no backward pass. Left alone, autograd would skip them and give wrong gradients in silence."""

from typing import Any, NoReturn

import torch
from torch import Tensor


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, *sources: Tensor | None) -> Tensor:
        return result.clone()  # Autograd would forbid changing an input in place once it was returned.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("a model patched by tilestep is for inference only; call undo() before computing gradients")


def without_backward(result: Tensor, *sources: Tensor | None) -> Tensor:
    """`result`, such that asking for the gradient of one of its `sources` raises."""
    return _NoBackward.apply(result, *sources) if torch.is_grad_enabled() else result
