"""`patch`: do everything that can fail, and only then change the model."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilestep._comm.ranks import Ranks
from tilestep._core.extras import import_extra
from tilestep._runtime.target import kernel_target
from tilestep.formats import format_named
from tilestep.formats.base import WeightFormat
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.transformers.experts.layer import PatchedExperts, remove_experts
from tilestep.integrations.transformers.experts.layout import is_experts_layer
from tilestep.integrations.transformers.experts.owner import take_over_owners
from tilestep.integrations.transformers.experts.sharding import ExpertSplit, together
from tilestep.integrations.transformers.handle import Patch
from tilestep.integrations.transformers.survey import Survey
from tilestep.integrations.transformers.swap import restore_methods, swap_methods
from tilestep.moe.parallel.selector import resolve_mode
from tilestep.moe.weights import ExpertWeights


def patch(
    model: nn.Module,
    quantize: str | None = None,
    *,
    group_size: int = 128,
    group: Any = None,
    keep_float: Iterable[str] = (),
    max_decode_tokens: int = 256,
    fused_mode: int | None = None,
    backend: str | None = None,
) -> Patch:
    """Run this model's conv, delta-rule and MoE layers through tilestep. If it raises, the model is as it was.

    `quantize` names a format, such as "int8", "fp8" or "int4", that replaces the float experts, except under the
    modules that `keep_float` names. `group_size` is int4's. The model then saves as a compressed-tensors checkpoint.

    With a process `group`, each rank keeps only its own experts, and this call and every forward pass are collective;
    `max_decode_tokens` and `fused_mode` then go to each layer's `ExpertParallelMoE`.
    """
    ranks, tally = None if group is None else Ranks.of(group), Tally("transformers", ["conv", "moe"])
    with together(ranks) as layers:
        format = _check_arguments(model, quantize, group_size)
        import_extra("transformers")  # This checks its version.
        survey = Survey.of(model, tally, backend)
        floats = _named_layers(keep_float, survey)
        split = None if ranks is None else ExpertSplit(ranks, max_decode_tokens, resolve_mode(fused_mode))
        _check_backend(model, survey, backend)
        layers += survey.experts
        stock = {name: served.parameters.of(model.get_submodule(name)) for name, served in survey.experts.items()}
        staged = {name: _new_weights(name, stock[name], None if name in floats else format, split) for name in stock}
    for name, weights in staged.items():
        if split is not None and weights is not None:
            split.check(weights, survey.experts[name].activation, backend)
    if warning := _shortfall(model, survey, format, stock):
        warnings.warn(warning, stacklevel=2)

    restorers: list[Callable[[], None]] = []
    block_tally, delta_tally = Tally("transformers", ["block"]), Tally("transformers", ["delta"])
    blocks = survey.blocks(model, block_tally) if split is None else {}
    deltas = survey.delta_layers(model, tally, delta_tally, backend)
    for name, forward in {**survey.convs, **deltas, **blocks}.items():
        swap_methods(model.get_submodule(name), forward=forward)
        restorers.append(partial(restore_methods, model.get_submodule(name)))
    experts = {name: PatchedExperts(tally, backend, served, split) for name, served in survey.experts.items()}
    for name, layer in experts.items():
        layer.install(model.get_submodule(name), staged[name])
        restorers.append(partial(remove_experts, model.get_submodule(name)))
    if permanent := any(weights is not None for weights in staged.values()):
        restorers.clear()
        take_over_owners(model)
    replaced = {**dict.fromkeys(survey.convs, "conv"), **dict.fromkeys(experts, "moe")}
    methods = {name: layer.methods for name, layer in experts.items() if split is not None}
    return Patch(
        calls=tally.served, handed_back=tally.handed_back, replaced=replaced, declined=survey.declined, methods=methods,
        blocks=list(blocks), block_calls=block_tally.served, blocks_handed_back=block_tally.handed_back,
        delta_layers=list(deltas), delta_calls=delta_tally.served, deltas_handed_back=delta_tally.handed_back,
        _restorers=restorers, _permanent=permanent,
    )  # fmt: skip


def _check_arguments(model: object, quantize: object, group_size: object) -> WeightFormat | None:
    """Returns the format to quantise to, if there is one."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    format = format_named("float" if quantize is None else quantize, "quantize", group_size=group_size)
    return None if format.name == "float" else format


def _check_backend(model: nn.Module, survey: Survey, backend: str | None) -> None:
    layers = [model.get_submodule(name) for name in (*survey.convs, *survey.experts)]
    for device in {tensor.device for layer in layers for tensor in layer.parameters() if not tensor.is_meta}:
        kernel_target(backend, device)


def _named_layers(names: Iterable[str], survey: Survey) -> set[str]:
    """The experts modules that `names` are, or hold."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"keep_float must be a list of module names, got {type(names).__name__}")
    found = set()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"keep_float must hold module names, got {name!r}")
        under = [layer for layer in (*survey.experts, *survey.declined) if f"{layer}.".startswith(f"{name}.")]
        if not under:
            example = next((f", such as {layer!r}" for layer in survey.experts), "")
            raise ValueError(f"keep_float has {name!r}; expected an experts module or one that holds it{example}")
        found.update(under)
    return found


def _new_weights(
    name: str, stock: ExpertWeights, format: WeightFormat | None, split: ExpertSplit | None
) -> ExpertWeights | None:
    """What is to take the place of the module's parameters, or None to use those as they are."""
    weights = stock if split is None else split.own(name, stock)
    with torch.inference_mode(False):
        if format is None or stock.quantized:
            return None if split is None else weights._map(_copy)
        converted = weights._converted(format)
        # The biases are still the module's, or views of them.
        banks = [_copy(bank) if key.endswith("_bias") else bank for key, bank in converted._named().items()]
        return ExpertWeights._of(converted._layout, banks)


def _copy(bank: Tensor) -> Tensor:
    """A view would keep the other ranks' experts alive."""
    return bank.detach().clone(memory_format=torch.contiguous_format)


def _shortfall(
    model: nn.Module, survey: Survey, format: WeightFormat | None, stock: dict[str, ExpertWeights]
) -> str | None:
    """A warning, if the patch does nothing of what was asked."""
    reasons = {name: f"{name} is left as it is, since {reason}" for name, reason in survey.declined.items()}
    if not survey.convs and not survey.experts:
        return f"tilestep replaced nothing: {next(iter(reasons.values()), 'the model has no causal conv or experts')}"
    if format is None or any(weights.format in ("float", format.name) for weights in stock.values()):
        return None
    why = [f"{name} is already {weights.format}, and is served as that" for name, weights in stock.items()]
    why += [reason for name, reason in reasons.items() if is_experts_layer(name, model.get_submodule(name))]
    return f"tilestep quantised nothing: {next(iter(why), 'the model has no experts')}"
