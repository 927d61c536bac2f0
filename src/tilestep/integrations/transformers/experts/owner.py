"""The methods of a model that must know that we have replaced its experts' parameters."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from tilestep.integrations.common.patches import same_name_subclass
from tilestep.integrations.transformers.experts.saving import save_quantised
from tilestep.integrations.transformers.experts.state_dicts import below, refusal


def take_over_owners(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(stock := type(module), "save_pretrained") and _replaced_experts(module):
            methods = {
                "save_pretrained": _save_pretrained,
                "load_adapter": _load_adapter,
                "load_state_dict": _load_state_dict,
            }
            own = {name: method for name, method in methods.items() if hasattr(stock, name)}
            module.__class__ = same_name_subclass(stock, {**own, "_tilestep_stock": stock})


def _replaced_experts(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: module for name, module in modules if getattr(vars(module).get("tilestep"), "own", None)}


def _save_pretrained(self: Any, save_directory: Any, **options: Any) -> None:
    """transformers would save our buffers under our names, and later load random experts in their place."""
    save_quantised(self, _replaced_experts(self), save_directory, options)


def _load_state_dict(self: Any, state_dict: Any, *arguments: Any, **options: Any) -> Any:
    """A layer's own refusal would come only after torch had loaded the rest of the model."""
    for name, module in self.named_modules() if isinstance(state_dict, Mapping) else ():
        if "tilestep" in vars(module) and (reason := refusal(module, below(state_dict, f"{name}."), f"{name}.")):
            raise RuntimeError(f"nothing was loaded: {reason}")
    return self._tilestep_stock.load_state_dict(self, state_dict, *arguments, **options)


def _load_adapter(self: Any, *arguments: Any, **options: Any) -> Any:
    """transformers would load the rest of the adapter, and pass over its tensors for those experts."""
    earlier = set(getattr(self, "peft_config", ()))
    loaded = self._tilestep_stock.load_adapter(self, *arguments, **options)
    prefixes = [f"{name}." for name in _replaced_experts(self)]
    if lost := [key for key in loaded.unexpected_keys if any(prefix in key for prefix in prefixes)]:
        for name in set(self.peft_config) - earlier:
            self.delete_adapter(name)
        raise RuntimeError(f"{min(lost)} must be loaded and merged before tilestep quantises or shards those experts")
    return loaded
