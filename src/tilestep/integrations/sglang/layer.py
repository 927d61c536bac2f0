"""The `layer` part: a decoder layer's residual adds, norms and projections, in a small step."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.decoder import Decoder, DecoderSpec, Sublayer
from tilestep.integrations.common.layers import DecoderLayer
from tilestep.integrations.common.modules import ModuleNorm, tensors_of, without_projections
from tilestep.integrations.common.trials import site_trials
from tilestep.integrations.sglang import obstacles, symbols
from tilestep.integrations.sglang.formats import plain_format
from tilestep.integrations.sglang.gdn import core_of
from tilestep.integrations.sglang.scope import TOLERANCE, Scope, tally
from tilestep.linear.projection import Projection


class _Linear:
    def __init__(self, module: Any) -> None:
        self._module, self.in_features, self.out_features = module, module.input_size, module.output_size
        self.obstacle: str | None = obstacles.OWN_LAYOUT.format("a projection")
        with suppress(Unsupported):
            self._format = plain_format(module, "weight", symbols.PLAIN_LINEARS, "a projection")
            self.projection()._check("its ")
            self.obstacle = None

    def projection(self) -> Projection:
        weight, *scale = tensors_of(self._module, "weight", self._format)
        return Projection._unchecked(self._format.key, weight, scale[0] if scale else None, self._module.bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._module(x)[0]


def _mixer(layer: Any) -> Sublayer:
    """Each core gets, as its step, the keywords of the layer's forward."""
    norm = ModuleNorm(layer.input_layernorm)
    if hasattr(layer, "linear_attn"):
        mixer, core = layer.linear_attn, core_of(layer.linear_attn)
        inputs = [_Linear(mixer.in_proj_qkvz), _Linear(mixer.in_proj_ba)]
        return Sublayer(
            norm, lambda _, step, *each: core(step["forward_batch"], *each), inputs, _Linear(mixer.out_proj)
        )
    twin = without_projections(layer, "qkv_proj", "o_proj")

    def attend(_: Any, step: Any, qkv: Tensor) -> Tensor:
        return twin.self_attention(step["positions"], qkv, step["forward_batch"])

    return Sublayer(norm, attend, [_Linear(layer.qkv_proj)], _Linear(layer.o_proj))


def _mlp(layer: Any) -> Sublayer:
    norm, mlp = ModuleNorm(layer.post_attention_layernorm), layer.mlp
    if symbols.MLP.is_class_of(mlp):
        return Sublayer(norm, lambda _, step, x: mlp.act_fn(x), [_Linear(mlp.gate_up_proj)], _Linear(mlp.down_proj))
    return Sublayer(norm, lambda _, step, x: mlp(x, step["forward_batch"]))


def _take(layer: Any, scope: Scope) -> None:
    described = DecoderLayer(obstacle=scope.obstacle("layer"), has_experts=hasattr(layer.mlp, "experts"))
    decoder = Decoder(layer, DecoderSpec(True, _mixer, _mlp), described, scope.policy(), tally)
    kind = type(layer), *(each.projection().format for site in decoder.sites if site.is_served for each in site.linears)
    trials = partial(site_trials, decoder.sites, layer.input_layernorm.weight)
    scope.check.require("the norms and projections", kind, trials, TOLERANCE)
    decoder.confirm()
    stock, stream, add = layer.forward, symbols.STREAM.get(), symbols.PLAIN_ADD.get()

    def forward(*, hidden_states: Any, **step: Any) -> Any:
        """SGLang keeps a large step, and a layer whose input a drafter such as EAGLE-3 wants to see."""
        batch, tokens = step["forward_batch"], step["positions"].shape[-1]
        if not (tokens and decoder.serves(tokens)) or step.get("captured_last_layer_outputs") is not None:
            return stock(hidden_states=hidden_states, **step)
        hidden, residual = batch.residual_stream.export(hidden_states)
        hidden, residual = decoder.run(layer, hidden, residual, step)
        hidden, batch.residual_stream = stream.from_handoff(hidden, residual, add)  # As between pipeline stages.
        return hidden

    layer.forward = forward


def take(layer: Any, scope: Scope) -> None:
    tally.attempt("decoder_layers", partial(_take, layer, scope), logging.INFO)
