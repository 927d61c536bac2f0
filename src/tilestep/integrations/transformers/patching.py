"""`patch`: do everything that can fail, and only then change the model."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from tilestep._core.extras import import_extra
from tilestep._runtime.target import kernel_target
from tilestep.integrations.transformers.experts import PatchedExperts, remove_experts
from tilestep.integrations.transformers.handle import Patch, new_tally
from tilestep.integrations.transformers.layout import PROJECTIONS
from tilestep.integrations.transformers.sharding import Sharding, together
from tilestep.integrations.transformers.survey import Survey
from tilestep.integrations.transformers.swap import restore_methods, swap_methods
from tilestep.moe.parallel.ranks import Ranks
from tilestep.moe.parallel.selector import resolve_mode
from tilestep.moe.weights import ExpertWeights


def patch(
    model: nn.Module,
    quantize: str | None = None,
    *,
    group: Any = None,
    keep_float: Iterable[str] = (),
    max_decode_tokens: int = 256,
    fused_mode: int | None = None,
    backend: str | None = None,
) -> Patch:
    """Run this model's causal convs and SwiGLU experts through tilestep. If it raises, the model is as it was.

    `quantize="w8a8"` replaces the float experts with int8 ones, except under the modules that `keep_float` names.
    With a process `group`, each rank keeps only its own experts, and this call and every forward pass are collective;
    `max_decode_tokens` and `fused_mode` then go to each layer's `ExpertParallelMoE`.
    """
    ranks, tally = None if group is None else Ranks.of(group), new_tally()
    with together(ranks) as layers:
        _check_arguments(model, quantize)
        import_extra("transformers")  # This checks its version.
        survey = Survey.of(model, tally, backend)
        floats = _named_layers(keep_float, survey)
        sharding = None if ranks is None else Sharding(ranks, max_decode_tokens, resolve_mode(fused_mode))
        _check_backend(model, survey, backend)
        layers += survey.experts
        staged = {
            name: _new_weights(name, model.get_submodule(name), bool(quantize) and name not in floats, sharding)
            for name in survey.experts
        }
    for name, weights in staged.items():
        if sharding is not None and weights is not None:
            sharding.check(weights, survey.experts[name], backend)
    if not survey.convs and not survey.experts:
        why = next((f"{name} is left as it is, since {reason}" for name, reason in survey.declined.items()), None)
        warnings.warn(f"tilestep replaced nothing: {why or 'the model has no causal conv or experts'}", stacklevel=2)

    restorers: list[Callable[[], None]] = []
    for name, forward in survey.convs.items():
        swap_methods(model.get_submodule(name), forward=forward)
        restorers.append(partial(restore_methods, model.get_submodule(name)))
    experts = {name: PatchedExperts(tally, backend, limit, sharding) for name, limit in survey.experts.items()}
    for name, layer in experts.items():
        layer.install(model.get_submodule(name), staged[name])
        restorers.append(partial(remove_experts, model.get_submodule(name)))
    if permanent := any(weights is not None for weights in staged.values()):
        restorers.clear()
        _forbid_saving(model)
    replaced = {**dict.fromkeys(survey.convs, "conv"), **dict.fromkeys(experts, "moe")}
    methods = {name: layer.methods for name, layer in experts.items() if sharding is not None}
    return Patch(tally.served, tally.handed_back, replaced, survey.declined, methods, restorers, permanent)


def _check_arguments(model: object, quantize: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if quantize not in (None, "w8a8"):
        raise ValueError(f'quantize is {quantize!r}; expected None or "w8a8"')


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


def _new_weights(name: str, module: nn.Module, int8: bool, sharding: Sharding | None) -> ExpertWeights | None:
    """What is to take the place of the module's parameters, or None to use those as they are."""
    banks = [getattr(module, projection) for projection in PROJECTIONS]
    if sharding is not None:
        banks = [sharding.own(name, bank) for bank in banks]
    with torch.inference_mode(False):
        if int8:
            return ExpertWeights.quantize(*banks)
        # A view would keep the other ranks' experts alive.
        return None if sharding is None else ExpertWeights(*(bank.clone() for bank in banks))


def _forbid_saving(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*arguments: object, **options: object) -> NoReturn:
    raise RuntimeError(
        "this model cannot be saved: tilestep has quantised or sharded its experts, and transformers would load "
        "random ones in their place; keep the original checkpoint, and patch it after loading"
    )
