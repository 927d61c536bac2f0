"""A twin is a copy of one of vLLM's layers that can be changed, laid out or run while the layer stays as it is."""

import copy
from typing import Any

import torch


def twin_of(layer: Any, own_weights: bool = False) -> Any:
    """It shares the layer's children. Unless it has `own_weights`, it shares the layer's parameters too."""
    twin = copy.copy(layer)
    vars(twin).update({name: dict(vars(layer)[name]) for name in ("_parameters", "_buffers", "_modules")})
    for name, weight in layer.named_parameters(recurse=False, remove_duplicate=False) if own_weights else ():
        setattr(twin, name, clone := torch.nn.Parameter(weight.data.clone(), requires_grad=False))
        vars(clone).update({key: value for key, value in vars(weight).items() if not key.startswith("_")})
    return twin
