"""The checks that every `from_checkpoint` makes of its arguments, before it looks at any scheme."""

from collections.abc import Mapping

from torch import Tensor

PREFIX_EXAMPLES = '"model.layers.3.mlp.experts" or "model.layers.3.linear_attn.out_proj"'


def checked_prefix(prefix: object) -> str | None:
    """Return a module's full name without its final dot, or None for None."""
    if prefix is None:
        return None
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a module's name or None, got {type(prefix).__name__}")
    if not (name := prefix.removesuffix(".")):
        raise ValueError(f"prefix is empty; expected None, or a name such as {PREFIX_EXAMPLES}")
    return name


def check_named_tensors(tensors: object, example: str) -> None:
    """Require some tensors by name, on one device. `example` is a name that the caller takes."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict of tensors by name, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f'tensors is empty; expected names such as "{example}"')
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    devices = {tensor.device: name for name, tensor in tensors.items() if not str(name).endswith("weight_shape")}
    if len(devices) > 1:
        raise ValueError(
            " and ".join(f"{name} is on {device}" for device, name in devices.items()) + "; expected one device"
        )
