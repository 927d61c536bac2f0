"""A whole MoE block beside vLLM's router and shared expert, around routed experts that have been proved."""

from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.contest import PLAIN_TOLERANCE, QUANTISED_TOLERANCE, Contest, Pair, Size
from tilestep.integrations.common.self_check import noise
from tilestep.integrations.vllm import proving
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.linears import has_static_inputs
from tilestep.integrations.vllm.moe.block import BLOCKS, VllmBlock, give_back, run_vllms_block
from tilestep.integrations.vllm.moe.contest import kind_of
from tilestep.moe.router.torch_backend import route

_NUDGE = 1e-3  # Far more than two sums in fp32 differ by.


class BlockContest(Contest):
    name = "the whole blocks"

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._block: VllmBlock = runner._tilestep
        layer, shared = runner.routed_experts, self._block.shared
        self.kind = f"{kind_of(layer)}, {self._block.router.of(runner).scoring} router"
        formats = {layer.quant_method._tilestep.layout.format.name}
        if shared:
            width = runner.shared_experts._layer.down_proj.input_size_per_partition
            self.kind += f", shared expert of {width} in {shared.format.key}"
            formats.add(shared.format.name)
        self.tolerance = PLAIN_TOLERANCE if formats == {"float"} else QUANTISED_TOLERANCE

    def pair(self, size: Size, seed: int) -> Pair:
        runner, config = self._runner, self._runner.moe_config
        x = noise(
            size.tokens, config.hidden_dim, like=runner.gate.weight.new_empty(0, dtype=config.in_dtype), seed=seed
        )
        padding = x.new_zeros(len(x), dtype=torch.bool)

        def ours(**options: Any) -> list[Tensor]:
            with proving.step_context(is_padding=padding):
                return [self._block.run(runner, x.clone(), **options)]

        def theirs() -> list[Tensor]:
            with proving.step_context(is_padding=padding):
                return [run_vllms_block(runner, x.clone())]

        if any(map(has_static_inputs, runner.modules())):
            return Pair(ours, theirs, ties=lambda: self._ties(x), plain=lambda: ours(backend="torch"))
        return Pair(ours, theirs, ties=lambda: self._ties(x))

    def _ties(self, x: Tensor) -> Tensor:
        """The tokens whose experts rounding decides. Our kernels have no say here, so a wrong one cannot hide."""
        runner, router = self._runner, self._block.router.of(self._runner)
        _, chosen = runner.router._compute_routing(x, runner.gate(x)[0], torch.int32)
        nudge = _NUDGE * noise(*x.shape, like=x.float(), seed=-1)
        exact = [route(x + each, router, None)[0] for each in (nudge, -nudge)]
        return torch.stack([(ids.sort(1).values != chosen.sort(1).values).any(1) for ids in exact]).any(0)

    def hand_back(self, reason: str) -> None:
        give_back(self._runner)
        tally.take_back(BLOCKS, reason)
