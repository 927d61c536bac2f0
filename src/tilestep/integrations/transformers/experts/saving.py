"""`save_pretrained` for a model whose experts we have quantised: a compressed-tensors checkpoint."""

import inspect
import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.extras import import_extra
from tilestep._core.files import replacing
from tilestep.formats.export import check_exportable, export_config, export_matrix
from tilestep.integrations.transformers.experts.layout import is_experts_layer
from tilestep.integrations.transformers.swap import is_swapped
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
    read_by_transformers: bool = True


class _Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]  # Under names that transformers has still to turn into the family's.
    quantization_config: dict[str, Any]
    unreadable: str | None  # Why transformers could not load it, and what can.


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
    tensors, config, unreadable = _checkpoint(model, layers)
    if unreadable:
        if options.get("push_to_hub"):
            raise RuntimeError("this model cannot be saved with push_to_hub=True; call model.push_to_hub instead")
        warnings.warn(unreadable, stacklevel=3)
    model.config.quantization_config = config
    try:
        model._tilestep_stock.save_pretrained(model, save_directory, **{**options, "state_dict": tensors})
    finally:
        del model.config.quantization_config
    rank = (
        torch.distributed.get_rank() if torch.distributed.is_available() and torch.distributed.is_initialized() else 0
    )
    if unreadable and options.get("is_main_process", True) and rank == 0:  # No other process writes the config.
        _stop_transformers(Path(save_directory) / "config.json", unreadable)


def _stop_transformers(path: Path, reason: str) -> None:
    """Make `from_pretrained` raise, in any process, where it would make up random experts.

    transformers takes `transformers_weights` for the name of the weights' file, and quotes it in an error if it is no
    such name. vLLM does not read it. It must be added afterwards, since transformers leaves it out when it saves.
    """
    config = {**json.loads(path.read_text(encoding="utf-8")), "transformers_weights": f"none, since {reason}"}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def refuse_stock_save() -> None:
    """Raise if the `save_pretrained` of a model that we have not taken over is asking for our buffers.

    That is so where only a part of the model was patched. A module cannot see what holds it, so we look at the callers.
    """
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        if (
            frame.f_code.co_name == "save_pretrained"
            and frame.f_globals.get("__name__") == "transformers.modeling_utils"
        ):
            model = frame.f_locals["self"]
            if not is_swapped(model) and not getattr(model, "peft_config", None):
                raise RuntimeError(
                    "this model cannot be saved: only a part of it was given to patch, and transformers would load "
                    "random experts in place of that part's; patch the whole model, with keep_float for the rest"
                )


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


def _checkpoint(model: Any, layers: dict[str, Any]) -> _Checkpoint:
    prefixes = tuple(f"{name}." for name in layers)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(prefixes)}
    projections: dict[str, None] = {}
    for name, module in layers.items():
        weights = module.tilestep.weights(module)
        names = _projection_names(model, name, module.tilestep.stock.parameters.projections, weights.gated)
        projections |= dict.fromkeys([*names.w13, *names.w2])
        tensors |= {f"{name}.{key}": tensor for key, tensor in _layer_tensors(weights, names).items()}
    floats = [name for name, module in model.named_modules() if is_experts_layer(name, module) and name not in layers]
    holders = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    target = rf"re:.*\.({'|'.join(holders)})\.\d+\.({'|'.join(projections)})$"
    config = export_config(weights._format, [target], [_pattern_of_layer(model, name) for name in floats])
    return _Checkpoint(tensors, config, _why_unreadable(model, weights, names, bool(floats)))


def _layer_tensors(weights: ExpertWeights, names: _Names) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for expert in range(weights.num_experts):
        for projection, halves in zip(PROJECTIONS, (names.w13, names.w2), strict=True):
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
        return _Names(found[0], found[1])
    return _Names(["gate_proj", "up_proj"] if gated else ["up_proj"], ["down_proj"], read_by_transformers=False)


def _why_unreadable(model: Any, weights: ExpertWeights, names: _Names, has_floats: bool) -> str | None:
    if not names.read_by_transformers:
        reason = f"{model.config.model_type}'s experts only as stacked floats"
    elif weights.format not in _LOADED_BY_TRANSFORMERS:
        reason = f"no {weights.format} experts from compressed-tensors"
    elif has_floats and weights._format.packed:
        reason = f"no float experts beside {weights.format} ones"
    else:
        return None
    return (
        f"transformers reads {reason}, so it will not load the experts of this checkpoint; load it with vLLM or "
        "tilestep's ExpertWeights.from_checkpoint, or load the original checkpoint and patch it"
    )


def _pattern_of_layer(model: Any, layer: str) -> str:
    """Matches the layer's experts from "layers.3" on, since engines differ in what they put before that."""
    (saved,) = _as_saved(model, f"{layer}.0.projection", torch.empty(0))
    words = saved.split(".")[:-2]
    last_number = max((index for index, word in enumerate(words) if word.isdigit()), default=0)
    return rf"re:(.*\.)?{re.escape('.'.join(words[max(last_number - 1, 0) :]))}\..*"
