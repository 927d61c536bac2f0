"""Putting our forward in the place of each Qwen decoder layer's own, once vLLM has built a model."""

import logging
from functools import cache, wraps
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.seams import Patches, namesake
from tilestep.integrations.vllm import loading, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.layer.served import ServedDecoder
from tilestep.integrations.vllm.layer.sites import CALLS, PROJECTIONS, register_op
from tilestep.integrations.vllm.settings import Settings

_LAYERS = "decoder_layers"


def install(settings: Settings, patches: Patches) -> None:
    """Make vLLM's loader show us each new model."""
    build = symbols.BUILD_MODEL.get()

    @wraps(build)
    def build_and_ask(vllm_config: Any, **keywords: Any) -> Any:
        model = build(vllm_config, **keywords)
        with symbols.SET_CONFIG.get()(vllm_config):
            for module in model.modules():
                take_over(module, vllm_config, settings)
        return model

    tally.watch(_LAYERS, PROJECTIONS, CALLS)
    patches.rebind(build, build_and_ask)


def take_over(layer: Any, config: Any, settings: Settings) -> None:
    """Serve this module, if it is a decoder layer that we know and have not been shown before."""
    path = f"{type(layer).__module__}:{type(layer).__name__}"
    compiled = next((traced for kind, traced in symbols.DECODERS.items() if kind.path == path), None)
    if compiled is None or hasattr(layer, "_tilestep"):
        return
    try:
        layer._tilestep = ServedDecoder(layer, config, compiled, settings)
    except Unsupported as reason:
        layer._tilestep = None
        tally.hand_back(_LAYERS, str(reason), logging.INFO)
    else:
        register_op()
        layer.__class__ = _subclass(layer.__class__)
        loading.when_loaded(layer, lambda loaded: loaded._tilestep.confirm())
        tally.serve(_LAYERS)


@cache
def _subclass(stock: Any) -> type:
    def forward(self: Any, hidden_states: Tensor, residual: Tensor | None, positions: Tensor, **kwargs: object) -> Any:
        if self._tilestep.takes(hidden_states, residual):
            return self._tilestep.run(self, hidden_states, residual, positions)
        return stock.forward(self, hidden_states, residual, positions, **kwargs)

    return namesake(stock, {"forward": forward})
