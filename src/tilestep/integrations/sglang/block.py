"""The `moe` part: serving a whole MoE block, or else its routed experts."""

import logging
from functools import partial
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.layers import BlockLayer
from tilestep.integrations.common.modules import experts_of, some_experts, tensors_of
from tilestep.integrations.common.trials import block_trials
from tilestep.integrations.sglang import obstacles, symbols
from tilestep.integrations.sglang.experts import Routed
from tilestep.integrations.sglang.formats import plain_format
from tilestep.integrations.sglang.scope import TOLERANCE, Scope, tally
from tilestep.moe.router.router import Router, Rule


class Block:
    """Building it replaces the block's forward, or raises Unsupported with the block unchanged."""

    def __init__(self, block: Any, routed: Routed, scope: Scope) -> None:
        self._block, self._routed, self._stock, config = block, routed, block.forward, block.topk.topk_config
        self._rule, mlp = Rule(config.top_k, "softmax", bool(config.renormalize), 1, 1, 1.0), block.shared_expert
        if block.reduce_results or block.num_fused_shared_experts != (mlp is None):
            raise Unsupported("the block sums over the ranks itself, or has not exactly one shared expert")
        self._linears = () if mlp is None else (mlp.gate_up_proj, mlp.down_proj)
        self._formats = {plain_format(m, "weight", symbols.PLAIN_LINEARS, "the shared expert") for m in self._linears}
        try:
            (shared := self._weights()["shared"])._check()
        except ValueError as error:  # Its projections have two formats, or their scales are packed.
            raise Unsupported(obstacles.OWN_LAYOUT.format("the shared expert")) from error
        scope.policy().require(BlockLayer(shared_format=shared._format))
        trials = partial(block_trials, block.gate.weight, config.top_k, self._run, self._stock)
        scope.check.require("the MoE block", (routed.kind, *self._formats), trials, TOLERANCE)
        block.forward = self.forward

    def _weights(self) -> dict[str, Any]:
        block, weights = self._block, self._routed.weights()
        if self._linears:
            (format,) = self._formats
            shared = experts_of(format, *(tensors_of(linear, "weight", format) for linear in self._linears))
        else:  # SGLang has made the shared expert the last of the routed ones.
            weights, shared = some_experts(weights, slice(-1)), some_experts(weights, slice(-1, None))
        router = Router._unchecked(block.gate.weight, None, None, self._rule)
        return {"router": router, "weights": weights, "shared": shared, "shared_gate": block.shared_expert_gate.weight}

    def _run(self, x: Tensor) -> Tensor:
        return self._routed.experts.run_block(x, **self._weights())

    def forward(self, hidden_states: Tensor, forward_batch: Any = None, defer_finalize: bool = False) -> Tensor:
        out = None if defer_finalize else tally.attempt("moe_block", partial(self._run, hidden_states))
        return self._stock(hidden_states, forward_batch, defer_finalize) if out is None else out


def take(decoder: Any, scope: Scope) -> None:
    if symbols.BLOCK.is_class_of(decoder.mlp):
        tally.attempt("moe_layers", partial(_take, decoder.mlp, scope), logging.INFO)


def _take(block: Any, scope: Scope) -> None:
    routed = getattr(block.experts, "_tilestep", None) or Routed(block.experts, scope)
    if isinstance(routed, str):
        raise Unsupported(routed)
    if not tally.attempt("moe_blocks", partial(Block, block, routed, scope), logging.INFO):
        routed.take_over(scope)
