"""Putting our block in the place of a `MoERunner`'s forward, when vLLM builds one whose experts we serve."""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.patches import Patches, same_name_subclass
from tilestep.integrations.common.policy import NoRoom
from tilestep.integrations.vllm import loading, proving, reasons, symbols
from tilestep.integrations.vllm.counting import logger, tally
from tilestep.integrations.vllm.moe.block import BLOCKS, VllmBlock, give_back, run_vllms_block
from tilestep.integrations.vllm.moe.block_contest import BlockContest
from tilestep.integrations.vllm.settings import Settings

_CALLS = "moe_block"


def install(settings: Settings, patches: Patches) -> None:
    """Make each new runner ask us."""
    stock = symbols.RUNNER.get()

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

    ours = same_name_subclass(stock, {"forward": forward})

    def take_over(self: Any) -> None:
        if not hasattr(self.routed_experts.quant_method, "_tilestep"):
            return
        try:
            if type(self) is not stock:
                raise Unsupported(f"the model has its own kind of runner, {type(self).__name__}")
            self._tilestep = VllmBlock(self, settings)
        except Unsupported as reason:  # This is usual, and we still serve the experts.
            tally.hand_back(BLOCKS, str(reason), logging.INFO)
        else:
            _register_op()
            self.__class__ = ours
            loading.when_loaded(self, confirm)

    def confirm(runner: Any) -> None:
        if not hasattr(runner.routed_experts.quant_method, "_tilestep"):  # Its experts have gone back to vLLM.
            give_back(runner)
            return
        try:
            runner._tilestep.check_loaded(runner)
        except Unsupported as reason:
            give_back(runner)
            logger.debug("the shared expert cannot be read, since %s", reason)
            shown = str(reason) if isinstance(reason, NoRoom) else reasons.own_layout("the shared expert")
            tally.hand_back(BLOCKS, shown, logging.INFO)
        else:
            tally.serve(BLOCKS)
            proving.enter(BlockContest, runner)

    tally.watch(BLOCKS, _CALLS)
    patches.after(stock, "__init__", take_over)


@cache
def _register_op() -> None:
    """As vLLM's own op does, ours finds its layer by name when it runs, so one compiled graph serves every layer."""
    runner_named, resolve = symbols.RUNNER_BY_NAME.get(), symbols.RESOLVE_RUNNER_NAME.get()

    def run(hidden_states: Tensor, layer_name: Any) -> Tensor:
        runner = runner_named(resolve(layer_name))
        if runner._tilestep.limit and tally.is_limited(_CALLS, runner._tilestep.limit, len(hidden_states)):
            return run_vllms_block(runner, hidden_states)
        out = tally.attempt(_CALLS, lambda: runner._tilestep.run(runner, hidden_states))
        if out is None:
            return run_vllms_block(runner, hidden_states)
        tally.serve("fused_moe")
        return out

    def fake(hidden_states: Tensor, layer_name: Any) -> Tensor:
        return hidden_states.new_empty(hidden_states.shape)

    run.__annotations__["layer_name"] = symbols.RUNNER_NAME_TYPE.get()
    symbols.REGISTER_OP.get()("tilestep_moe_block", run, fake_impl=fake)
