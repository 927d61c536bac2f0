"""Telling which format a state dict's experts are in, so that no layer takes another format's bits for its own.

Dtypes and shapes cannot tell: int8 and FP8 experts have the same ones. So a layer whose weights we hold has an empty
buffer, its *label*, whose name says what they are. Being a name, it survives any cast and any file format.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import FLOATS, dtype_name
from tilestep.integrations.transformers.experts.sharding import ExpertSplit
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.layout import PROJECTIONS

_LABEL, _SPACE = "format__", "__"
# The formats whose state dicts were once stored with no label: the dtypes of their codes and of their scales' bits, and
# the number of axes of their scales.
_FLOAT_BITS = (torch.int16, torch.int32)
_UNLABELLED: dict[str, tuple[tuple[torch.dtype, ...], tuple[torch.dtype, ...], int]] = {
    "float": (tuple(FLOATS), (), 0),
    "int8": ((torch.int8,), _FLOAT_BITS, 2),
    "fp8": ((torch.int8,), _FLOAT_BITS, 2),
    "fp8_block": ((torch.int8,), _FLOAT_BITS, 3),
    "int4": ((torch.int32,), _FLOAT_BITS, 3),
    "mxfp4": ((torch.int32,), (torch.int8,), 3),
    "nvfp4": ((torch.int32,), (torch.int8,), 3),
}


def label_of(weights: ExpertWeights, split: ExpertSplit | None) -> str:
    """Such as "format__int4__128__0__bfloat16": the format's key, the dtypes of its scales, and a rank's share."""
    words = weights._format.key.split()
    scales = [bank for name, bank in weights._named().items() if "_scale" in name]
    words += dict.fromkeys(dtype_name(bank.dtype) for bank in scales)
    if split is not None and split.ranks.size > 1:
        words += ["rank", str(split.ranks.rank), "of", str(split.ranks.size)]
    return _LABEL + _SPACE.join(words)


def below(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def refusal(module: Any, given: Mapping[str, Any], prefix: str) -> str | None:
    """Why a patched experts module cannot load these tensors, which are named below its `prefix`, if it cannot."""
    own = module.tilestep.own
    labels = [name for name in given if name.startswith(_LABEL)]
    if own is None and not labels and not any(name in given for name in PROJECTIONS):
        return None
    ours = module.tilestep.weights(module).format if own is None else _in_words(own.label)
    if own is None:
        theirs = [_in_words(label) for label in labels] or _unlabelled_formats(given)
    elif labels:
        theirs = [_in_words(label) for label in labels if label != own.label]
        if not theirs:
            return _wrong_tensor(module, given, prefix, ours)
    else:
        theirs = _unlabelled_formats(given)
        if own.layout.format.name in theirs or not any(name in given for name in (*PROJECTIONS, *own.names)):
            return _wrong_tensor(module, given, prefix, ours)
    return (
        f"{prefix.rstrip('.') or 'this layer'} holds {ours} experts, but the state dict's are "
        f"{' or '.join(theirs) or 'in an unknown format'}; patch the model as the saved one was patched, in its dtype, "
        "or load float weights before patching"
    )


def _in_words(label: str) -> str:
    name, *details = label.removeprefix(_LABEL).split(_SPACE)
    return f"{name} ({' '.join(details)})" if details else name


def _wrong_tensor(module: Any, given: Mapping[str, Any], prefix: str, ours: str) -> str | None:
    """torch would convert bits of another width as numbers, and load the tensors before one of a wrong shape."""
    own = module.tilestep.own
    if foreign := [name for name in given if name not in (*own.names, own.label)]:
        return (
            f"{prefix}{foreign[0]} must be loaded before tilestep quantises or shards those experts; "
            f"they are {ours} now, and take no float weights or adapters"
        )
    for name, meaning in zip(own.names, own.dtypes, strict=True):
        held = module.get_buffer(name)
        if not isinstance(new := given.get(name, held), Tensor):
            return f"{prefix}{name} must be a tensor, got {type(new).__name__}"
        if new.shape != held.shape or (meaning is not None and new.dtype != held.dtype):
            found, wanted = (f"{dtype_name(tensor.dtype)} {list(tensor.shape)}" for tensor in (new, held))
            return (
                f"{prefix}{name} is {found}, but these {ours} experts hold it as {wanted}; "
                "patch the same model in the same way, and do not cast the state dict"
            )
    return None


def _unlabelled_formats(given: Mapping[str, Any]) -> list[str]:
    """The formats that tensors with no label may be in. They may be only some of a layer's."""
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    codes = [tensors[name] for name in PROJECTIONS if name in tensors]
    scales = [tensor for name, tensor in tensors.items() if name.endswith("_scale_bits")]
    excluded = {name for bank in codes for name in _excluded_by_bytes(bank)}
    if any(name.endswith("_scale_2_bits") for name in tensors):
        excluded |= set(_UNLABELLED) - {"nvfp4"}
    elif len(codes) == len(scales) == len(PROJECTIONS):
        excluded.add("nvfp4")
    return [
        name
        for name, (code_dtypes, scale_dtypes, axes) in _UNLABELLED.items()
        if name not in excluded
        and all(bank.dtype in code_dtypes for bank in codes)
        and all(bank.dtype in scale_dtypes and bank.dim() == axes for bank in scales)
    ]


def _excluded_by_bytes(codes: Tensor) -> tuple[str, ...]:
    """Quantising takes a row's peak to the largest code. That is 127 in int8, whose 127 and -1 are NaN in FP8."""
    if codes.dtype != torch.int8 or codes.is_meta or codes.dim() != 3:
        return ()
    magnitudes = codes[:1] & 0x7F
    if (magnitudes == 0x7F).any():
        return "fp8", "fp8_block"
    return ("int8",) if (magnitudes == 0x7E).any() else ()
