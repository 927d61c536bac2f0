"""Putting our forward in the place of each Qwen decoder layer's own, once vLLM has built a model."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor

from tilestep.integrations.common.seams import Misfit, find, find_like, namesake, rebind
from tilestep.integrations.common.tally import REFUSALS
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.layer.served import ServedDecoder
from tilestep.integrations.vllm.layer.sites import CALLS, PROJECTIONS, TORCH_UTILS, register_op
from tilestep.integrations.vllm.settings import Settings

BUILD = "vllm.model_executor.model_loader.utils:initialize_model"
_LAYERS = "decoder_layers"
# The models are slow to import, so their classes are known by name. Each has whether torch.compile traces it.
_CLASSES = {
    "vllm.models.qwen3_5.nvidia.model:Qwen3_5DecoderLayer": False,
    "vllm.model_executor.models.qwen3_5:Qwen3_5DecoderLayer": True,
    "vllm.model_executor.models.qwen3_next:Qwen3NextDecoderLayer": True,
}


def prepare(settings: Settings) -> Callable[[], None]:
    """Check vLLM's loader, and return what makes it show us each new model."""
    build = find_like(BUILD, "(vllm_config, *, prefix='', model_class=None, model_config=None)")
    for name in ("_encode_layer_name", "_resolve_layer_name"):
        find_like(f"{TORCH_UTILS}:{name}", "(layer_name)")

    @wraps(build)
    def build_and_ask(vllm_config: Any, **keywords: Any) -> Any:
        model = build(vllm_config, **keywords)
        with find("vllm.config:set_current_vllm_config")(vllm_config):
            for module in model.modules():
                take_over(module, vllm_config, settings)
        return model

    def install() -> None:
        tally.watch(_LAYERS, PROJECTIONS, CALLS)
        rebind(build, build_and_ask)

    return install


def take_over(layer: Any, config: Any, settings: Settings) -> None:
    """Serve this module, if it is a decoder layer that we know and have not been shown before."""
    path = f"{type(layer).__module__}:{type(layer).__name__}"
    if path not in _CLASSES or hasattr(layer, "_tilestep"):
        return
    try:
        ours = _subclass(path)
        layer._tilestep = ServedDecoder(layer, config, _CLASSES[path], settings)
    except (*REFUSALS, Misfit) as reason:
        layer._tilestep = None
        tally.hand_back(_LAYERS, str(reason), logging.WARNING if isinstance(reason, Misfit) else logging.INFO)
    else:
        register_op()
        layer.__class__ = ours
        tally.serve(_LAYERS)


@cache
def _subclass(path: str) -> type:
    stock = find(path)

    def forward(self: Any, hidden_states: Tensor, residual: Tensor | None, positions: Tensor, **kwargs: object) -> Any:
        if self._tilestep.takes(hidden_states, residual):
            return self._tilestep.run(self, hidden_states, residual, positions)
        return stock.forward(self, hidden_states, residual, positions, **kwargs)

    find_like(f"{path}.forward", forward)
    return namesake(stock, {"forward": forward})
