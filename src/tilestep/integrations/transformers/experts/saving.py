"""`save_pretrained` for a model whose experts we have quantised: a compressed-tensors checkpoint."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.extras import import_extra
from tilestep.formats.export import check_exportable, export_config, export_matrix
from tilestep.integrations.transformers.experts.layout import is_experts_layer
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.layout import PROJECTIONS

# The options of `save_pretrained` that would change which tensors are saved, or their names, with their defaults.
_FIXED_OPTIONS = {"state_dict": None, "save_original_format": True, "distributed_checkpoint": False}
_LOADED_BY_TRANSFORMERS = ("fp8", "int4")  # As of 5.27.
_OF_EXPERT_0 = re.compile(r".*\.0\.(\w+)\.weight")


class _Names(NamedTuple):
    """What a family's checkpoints call one expert's projections."""

    w13: Sequence[str]  # Gate and up, or only up.
    w2: Sequence[str]


def save_quantised(model: Any, layers: dict[str, Any], save_directory: Any, options: dict[str, Any]) -> None:
    """Everything that can be refused is worked out before the first file is written."""
    try:
        _check_model(model, options)
        for name, module in layers.items():
            _check_layer(name, module)
    except ValueError as error:
        raise RuntimeError(
            f"this model cannot be saved: {error}; keep the original checkpoint, and patch it after loading"
        ) from error
    tensors, config = _checkpoint(model, layers)
    model.config.quantization_config = config
    try:
        model._tilestep_stock.save_pretrained(model, save_directory, **{**options, "state_dict": tensors})
    finally:
        del model.config.quantization_config


def _check_model(model: Any, options: dict[str, Any]) -> None:
    if not isinstance(model, import_extra("transformers").PreTrainedModel) or getattr(model, "peft_config", None):
        raise ValueError("its experts were replaced, and it has an adapter or is not a transformers model")
    if getattr(model, "hf_quantizer", None) or getattr(model.config, "quantization_config", None):
        raise ValueError("it was loaded with a quantization_config of its own")
    for name, default in _FIXED_OPTIONS.items():
        if options.get(name, default) is not default:
            raise ValueError(f"{name} cannot be changed for quantised experts")


def _check_layer(name: str, module: Any) -> None:
    if module.tilestep.split is not None:
        raise ValueError("each rank has only its own experts")
    weights, stock = module.tilestep.weights(module), module.tilestep.stock.parameters
    for projection in PROJECTIONS:
        check_exportable(weights._format, weights._matrix(projection))
    if stock.biases or stock.interleaved or stock.transposed:
        raise ValueError(f"{name} is biased, interleaved or transposed, and we do not write such families' layouts")


def _checkpoint(model: Any, layers: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, under names that transformers has still to turn into the family's, and the quantization_config."""
    prefixes = tuple(f"{name}." for name in layers)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(prefixes)}
    projections: dict[str, None] = {}
    for name, module in layers.items():
        weights = module.tilestep.weights(module)
        names = _projection_names(model, name, module.tilestep.stock.parameters.projections, weights.gated)
        projections |= dict.fromkeys([*names.w13, *names.w2])
        tensors |= {f"{name}.{key}": tensor for key, tensor in _layer_tensors(weights, names).items()}
    floats = [name for name, module in model.named_modules() if is_experts_layer(name, module) and name not in layers]
    if weights.format not in _LOADED_BY_TRANSFORMERS:
        _warn_of_transformers(f"reads no {weights.format} experts from compressed-tensors")
    elif floats and weights._format.packed:
        _warn_of_transformers(f"reads no float experts beside {weights.format} ones")
    holders = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    target = rf"re:.*\.({'|'.join(holders)})\.\d+\.({'|'.join(projections)})$"
    return tensors, export_config(weights._format, [target], [_pattern_of_layer(model, name) for name in floats])


def _layer_tensors(weights: ExpertWeights, names: _Names) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for expert in range(weights.num_experts):
        for projection, halves in zip(PROJECTIONS, names, strict=True):
            exported = export_matrix(weights._format, weights._expert(projection, expert), weights._matrix(projection))
            for half, parts in zip(halves, exported, strict=True):
                tensors |= {f"{expert}.{half}.{part}": tensor for part, tensor in parts.items()}
    return tensors


def _as_saved(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """What transformers would write for this one tensor of the model."""
    return import_extra("transformers.core_model_loading").revert_weight_conversion(model, {name: tensor})


def _projection_names(model: Any, layer: str, parameters: Sequence[str], gated: bool) -> _Names:
    """We ask transformers how it would save one tiny float expert. Its rows are numbered, to tell gate from up."""
    rows = torch.arange(2.0, device="cpu").reshape(1, 2, 1).repeat(1, 1, 2)
    found = []
    for parameter in parameters:
        saved = sorted(_as_saved(model, f"{layer}.{parameter}", rows).items(), key=lambda item: float(item[1].min()))
        found.append([match[1] for name, _ in saved if (match := _OF_EXPERT_0.fullmatch(name))])
    if [len(names) for names in found] == [2 if gated else 1, 1]:
        return _Names(*found)
    _warn_of_transformers(f"reads {model.config.model_type}'s experts only as stacked floats")
    return _Names(["gate_proj", "up_proj"] if gated else ["up_proj"], ["down_proj"])


def _warn_of_transformers(reason: str) -> None:
    warnings.warn(
        f"transformers {reason}, so it will not load the experts of this checkpoint; "
        "load it with vLLM or ExpertWeights.from_checkpoint",
        stacklevel=1,
    )


def _pattern_of_layer(model: Any, layer: str) -> str:
    """Matches the layer's experts from "layers.3" on, since engines differ in what they put before that."""
    (saved,) = _as_saved(model, f"{layer}.0.projection", torch.empty(0))
    words = saved.split(".")[:-2]
    last_number = max((index for index, word in enumerate(words) if word.isdigit()), default=0)
    return rf"re:(.*\.)?{re.escape('.'.join(words[max(last_number - 1, 0) :]))}\..*"
