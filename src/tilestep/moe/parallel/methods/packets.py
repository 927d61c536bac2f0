"""A packet joins several tensors with a row per token into one byte matrix, so that one collective carries them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pack(parts: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([as_bytes(part) for part in parts if part is not None], -1)


def as_bytes(tensor: Tensor) -> Tensor:
    # A fresh tensor, since `contiguous` leaves any stride on an axis of one element.
    return tensor.new_empty(tensor.shape).copy_(tensor).view(torch.uint8)


def unpack(packet: Tensor, like: Sequence[Tensor | None]) -> list[Any]:
    """Return the parts again, with the dtypes and row lengths of `like`."""
    parts: list[Tensor | None] = []
    for model in like:
        width = 0 if model is None else model.shape[-1] * model.element_size()
        parts.append(None if model is None else as_bytes(packet[..., :width]).view(model.dtype))
        packet = packet[..., width:]
    return parts
