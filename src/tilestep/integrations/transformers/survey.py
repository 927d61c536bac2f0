"""Finding the layers of a model that we can serve. Nothing is changed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.transformers.block import block_forward, is_block
from tilestep.integrations.transformers.conv import conv_forward, is_conv_layer
from tilestep.integrations.transformers.delta import delta_forward, is_delta_layer
from tilestep.integrations.transformers.experts.layout import ServedExperts, is_experts_layer, read_experts
from tilestep.integrations.transformers.swap import is_swapped


@dataclass
class Survey:
    convs: dict[str, Callable[..., Any]] = field(default_factory=dict)  # Each layer's new forward.
    experts: dict[str, ServedExperts] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module, tally: Tally, backend: str | None) -> "Survey":
        found = cls()
        for name, module in model.named_modules():
            if is_swapped(module):
                raise ValueError(f"model is already patched, at {name or 'its root'}; undo that patch first")
            try:
                if is_conv_layer(module):
                    found.convs[name] = conv_forward(module, tally, backend)
                elif is_experts_layer(name, module):
                    found.experts[name] = read_experts(name, module)
            except Unsupported as reason:
                found.declined[name] = str(reason)
        return found

    def delta_layers(
        self, model: nn.Module, tally: Tally, whole: Tally, backend: str | None
    ) -> dict[str, Callable[..., Any]]:
        """The new forward of each delta-rule layer that we know, among those whose conv we serve."""
        layers = {name: model.get_submodule(name) for name in self.convs}
        return {
            name: delta_forward(layer, self.convs[name], tally, whole, backend)
            for name, layer in layers.items()
            if is_delta_layer(layer)
        }

    def blocks(self, model: nn.Module, tally: Tally) -> dict[str, Callable[..., Any]]:
        """The new forward of each block that we know, among those whose experts we serve."""
        forwards = {}
        for name in (experts.rpartition(".")[0] for experts in self.experts):
            with suppress(Unsupported):
                if is_block(model.get_submodule(name)):
                    forwards[name] = block_forward(model.get_submodule(name), tally)
        return forwards
