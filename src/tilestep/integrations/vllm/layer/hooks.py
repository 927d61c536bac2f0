"""Putting our forward in the place of each decoder layer's own, once vLLM has built a model."""

import logging
from functools import cache, partial, wraps
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.decoder import Decoder
from tilestep.integrations.common.patches import Patches, same_name_subclass
from tilestep.integrations.common.sites import CALLS, PROJECTIONS
from tilestep.integrations.vllm import describe, loading, proving, reasons, symbols
from tilestep.integrations.vllm.copies import keep_copy
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.layer.contest import LAYERS, DecoderContest
from tilestep.integrations.vllm.layer.projections import MixerProjections
from tilestep.integrations.vllm.layer.site_op import make_opaque
from tilestep.integrations.vllm.linears import kernel_of, release
from tilestep.integrations.vllm.models import FAMILIES, Family
from tilestep.integrations.vllm.settings import Settings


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

    tally.watch(LAYERS, PROJECTIONS, CALLS)
    patches.rebind(build, build_and_ask)


def take_over(layer: Any, engine: Any, settings: Settings) -> None:
    """Serve this module, if it is a decoder layer that we know and have not been shown before."""
    path = f"{type(layer).__module__}:{type(layer).__name__}"
    for family in FAMILIES:
        for kind, compiled in family.decoders.items():
            if kind.path == path and not hasattr(layer, "_tilestep"):
                layer._tilestep = tally.attempt(
                    LAYERS, partial(_serve, layer, family, engine, compiled, settings), logging.INFO
                )


def _serve(layer: Any, family: Family, engine: Any, compiled: bool, settings: Settings) -> Decoder | MixerProjections:
    described, policy = describe.decoder(layer, family, engine, compiled), describe.policy("layer", settings)
    decoder: Decoder | MixerProjections
    if family.spec is None or family.registered is None:
        decoder = MixerProjections(layer, described, policy)
        decoder.attach()
    else:
        decoder = Decoder(layer, family.spec, described, policy, tally)
        make_opaque(decoder.sites, *family.registered(layer))
        layer.__class__ = _subclass(layer.__class__, compiled)
    for site in decoder.sites:
        prepare(site, compiled)
        copy_4_bit_weights(site, settings)
    loading.when_loaded(layer, _confirm)
    return decoder


def _confirm(layer: Any) -> None:
    layer._tilestep.confirm()
    release(*(linear.module for site in layer._tilestep.sites if not site.is_served for linear in site.linears))
    proving.enter(DecoderContest, layer)


def follow_the_mixers(layers: list[Any]) -> list[Any]:
    """Hand back each layer that would call our delta rule although that has gone. Return those that run our code."""
    for layer in layers:
        if any(hasattr(child, "_tilestep_has_left") for child in layer.children()):
            DecoderContest(layer).hand_back("its delta rule has gone back to vLLM")
    return [layer for layer in layers if layer._tilestep and any(site.is_served for site in layer._tilestep.sites)]


def prepare(site: Any, compiled: bool) -> None:
    """Hand the site back if torch.compile must see its projections, or else keep their weights readable."""
    modules = [linear.module for linear in site.linears if site.is_served]
    quantizers = [getattr(kernel_of(module), "quant_fp8", None) for module in modules]
    if compiled and any(quantizer is not None and not quantizer.enabled() for quantizer in quantizers):
        site.hand_back(reasons.COMPILED_QUANTISER)
        return
    for module in modules:
        module._cpu_skip_gemm_dispatch = True  # On a CPU, vLLM would otherwise free the weight once it is packed.


def copy_4_bit_weights(site: Any, settings: Settings) -> None:
    """Hand a site with 4-bit projections back, or else have them copied as they are loaded."""
    if not (packed := [linear for linear in site.linears if site.is_served and linear.storage]):
        return
    try:
        policy = describe.policy("layer", settings, next(packed[0].module.parameters()).device)
        policy.require(described := describe.copy())
    except Unsupported as reason:
        site.hand_back(str(reason))
        return
    site.restrict(lambda tokens: policy.refusal(described, tokens) is None)
    for linear in packed:
        keep_copy(linear.module, linear.storage)


@cache
def _subclass(stock: Any, compiled: bool) -> type:
    def forward(self: Any, hidden_states: Tensor, residual: Tensor | None, positions: Tensor, **kwargs: object) -> Any:
        """A model that is not compiled keeps vLLM's whole forward for a large batch, unless `quant` serves that."""
        if not compiled:
            self._tilestep.warm_up(hidden_states, residual)
            if not self._tilestep.gains(len(hidden_states)):
                return stock.forward(self, hidden_states, residual, positions, **kwargs)
        return self._tilestep.run(self, hidden_states, residual, positions)

    return same_name_subclass(stock, {"forward": forward, "_tilestep_is_compiled": compiled})
