"""Putting our block in the place of a `MoERunner`'s forward, when vLLM builds one whose experts we serve."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.seams import find, find_like, namesake
from tilestep.integrations.common.tally import REFUSALS
from tilestep.integrations.vllm.block.served import PADDING_MASK, ServedBlock
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings

_MODULE = "vllm.model_executor.layers.fused_moe.runner.moe_runner"
_RUNNER = f"{_MODULE}:MoERunner"
_BLOCKS, _CALLS = "moe_blocks", "moe_block"
_USED = {
    f"{_RUNNER}._forward_impl": "(self, hidden_states, router_logits, shared_experts_input, input_ids=None)",
    f"{_RUNNER}._maybe_apply_routed_scale_to_output": "(self, shared_output, fused_output)",
    f"{_RUNNER}._maybe_reduce_final_output": "(self, states, trunc_size, output_is_reduced=None)",
    f"{_RUNNER}._encode_layer_name": "(self)",
    f"{_MODULE}:get_layer_from_name": "(layer_name)",
    f"{_MODULE}:_resolve_layer_name": "(layer_name)",
    PADDING_MASK: "(num_tokens)",
}


def prepare(settings: Settings) -> Callable[[], None]:
    """Check vLLM's runner, and return what makes each new one ask us."""
    for path, parameters in _USED.items():
        find_like(path, parameters)
    stock, build = find(_RUNNER), find(_RUNNER).__init__

    def forward(
        self: Any,
        hidden_states: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """A runner that has a gate never reads `router_logits`."""
        if shared_experts_input is not None:
            return stock.forward(self, hidden_states, router_logits, input_ids, shared_experts_input)
        out = torch.ops.vllm.tilestep_moe_block(hidden_states, self._encode_layer_name())
        return self._maybe_reduce_final_output(out, None, False)

    find_like(f"{_RUNNER}.forward", forward)
    ours = namesake(stock, {"forward": forward})

    @wraps(build)
    def build_and_ask(self: Any, *arguments: Any, **keywords: Any) -> None:
        build(self, *arguments, **keywords)
        if not hasattr(self.routed_experts.quant_method, "_tilestep"):
            return
        try:
            if type(self) is not stock:
                raise ValueError(f"the model has its own kind of runner, {type(self).__name__}")
            self._tilestep = ServedBlock(self, settings)
        except REFUSALS as reason:  # This is usual, and we still serve the experts.
            tally.hand_back(_BLOCKS, str(reason), logging.INFO)
        else:
            _register_op()
            self.__class__ = ours
            tally.serve(_BLOCKS)

    def install() -> None:
        tally.watch(_BLOCKS, _CALLS)
        stock.__init__ = build_and_ask

    return install


@cache
def _register_op() -> None:
    """As vLLM's own op does, ours finds its layer by name when it runs, so one compiled graph serves every layer."""
    module = find(_MODULE)

    def run(hidden_states: Tensor, layer_name: Any) -> Tensor:
        runner = module.get_layer_from_name(module._resolve_layer_name(layer_name))
        out = tally.attempt(_CALLS, lambda: runner._tilestep.run(runner, hidden_states))
        if out is None:
            return _run_vllms_block(runner, hidden_states)
        tally.serve("fused_moe")
        return out

    def fake(hidden_states: Tensor, layer_name: Any) -> Tensor:
        return hidden_states.new_empty(hidden_states.shape)

    run.__annotations__["layer_name"] = module._layer_name_type
    find("vllm.utils.torch_utils:direct_register_custom_op")("tilestep_moe_block", run, fake_impl=fake)


def _run_vllms_block(runner: Any, x: Tensor) -> Tensor:
    """vLLM's router and shared expert, around our routed experts."""
    result = runner._forward_impl(x, x, x)
    shared, routed = runner._maybe_apply_routed_scale_to_output(
        *(result if isinstance(result, tuple) else (None, result))
    )
    return routed if shared is None else shared + routed
