"""The mixer's projections in a decoder layer whose forward stays vLLM's, since it has no plain add and norm."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.layers import DecoderLayer
from tilestep.integrations.common.policy import Policy
from tilestep.integrations.common.sites import Site
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.layer.modules import VllmLinear, reduction_after
from tilestep.integrations.vllm.models.qwen import run_delta_rule


class MixerProjections:
    """It stands where a `Decoder` would. Building it raises Unsupported, and changes nothing until `attach`.

    A delta rule gets a forward of ours, so that its two input projections are one call. In attention, only the two
    linear layers get one, so all that lies between them stays as vLLM has written it.
    """

    def __init__(self, layer: Any, described: DecoderLayer, policy: Policy) -> None:
        policy.require(described)
        self.serves = lru_cache(lambda tokens: policy.refusal(described, tokens) is None)
        self.sites: list[Site] = []
        self._backend = policy.backend
        self._forwards: dict[Any, Callable[[Tensor], Any]] = {}
        if layer.layer_type != "linear_attention":
            into, out = layer.self_attn.qkv_proj, layer.self_attn.o_proj
            self._forwards[into] = partial(_linear, self._site(into), None)
            self._forwards[out] = partial(_linear, self._site(out), reduction_after(out))
        elif hasattr(mixer := layer.linear_attn, "_tilestep"):
            sites = self._site(mixer.in_proj_qkvz, mixer.in_proj_ba), self._site(mixer.out_proj)
            core = partial(run_delta_rule, symbols.ENCODE_LAYER_NAME.get(), mixer)
            self._forwards[mixer] = partial(_delta_rule, *sites, core, reduction_after(mixer.out_proj))

    def _site(self, *modules: Any) -> Site:
        self.sites.append(Site(None, list(map(VllmLinear, modules)), self.serves, tally, backend=self._backend))
        return self.sites[-1]

    def attach(self) -> None:
        for module, ours in self._forwards.items():
            module.forward = partial(self._forward, ours, module.forward)

    def detach(self) -> None:
        for module in self._forwards:
            del module.forward

    def confirm(self) -> None:
        """Call this once the weights are loaded."""
        for site in self.sites:
            site.confirm()

    def _forward(self, ours: Callable[[Tensor], Any], stock: Callable[[Any], Any], hidden_states: Any) -> Any:
        """Inputs that vLLM has quantised already are no tensor."""
        is_plain = isinstance(hidden_states, Tensor) and hidden_states.dim() == 2 and not torch.compiler.is_compiling()
        return ours(hidden_states) if is_plain and self.serves(len(hidden_states)) else stock(hidden_states)


def _linear(site: Site, reduce: Callable[[Tensor], Tensor] | None, x: Tensor) -> tuple[Tensor, None]:
    """vLLM's linear layers also return a bias that they have not added."""
    (y,), _ = site(x)
    return y if reduce is None else reduce(y), None


def _delta_rule(
    into: Site, out_of: Site, core: Callable[..., Tensor], reduce: Callable[[Tensor], Tensor] | None, x: Tensor
) -> Tensor:
    return _linear(out_of, reduce, core(*into(x)[0]))[0]
