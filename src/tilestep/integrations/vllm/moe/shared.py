"""Reading one of vLLM's shared MLPs as an `ExpertWeights` of one expert. Only 4-bit weights need a copy."""

from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.formats.fp8 import Fp8Block
from tilestep.integrations.vllm import reasons, symbols
from tilestep.integrations.vllm.copies import copy_of, keep_copy
from tilestep.integrations.vllm.four_bit import storage_of
from tilestep.integrations.vllm.linears import format_of, scale_of, weight_of
from tilestep.integrations.vllm.moe.router import is_plain_gate
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.layout import Layout


class VllmShared:
    """Building it raises Unsupported for an MLP that we cannot read. The tensors are looked up at each call."""

    def __init__(self, mlp: Any) -> None:
        if not (symbols.QWEN_MLP.is_class_of(mlp) or symbols.DEEPSEEK_MLP.is_class_of(mlp)):
            raise Unsupported(f"the shared expert is of another kind, {type(mlp).__name__}")
        if mlp.down_proj.reduce_results and mlp.down_proj.tp_size > 1:
            raise Unsupported("the shared expert sums over the ranks itself")
        gate = getattr(mlp, "expert_gate", None)
        if gate is not None and not (is_plain_gate(gate) and gate.bias is None):
            raise Unsupported("the shared expert's gate is not a plain float one")
        what, linears = "the shared expert", (mlp.down_proj, mlp.gate_up_proj)
        self._storages = [storage_of(linear, what) for linear in linears]
        pairs = zip(self._storages, linears, strict=True)
        format, other = (storage.format if storage else format_of(linear, what) for storage, linear in pairs)
        if other != format:
            raise Unsupported(reasons.TWO_SHARED_FORMATS)
        if isinstance(format, Fp8Block) and mlp.down_proj.input_size_per_partition % format.block_n:
            raise Unsupported("one of the shared expert's FP8 blocks holds both gate and up rows")
        self.format, self._layout = format, Layout(format)

    def keep_copies(self, mlp: Any) -> None:
        """Call this before the weights are loaded, once it is settled that we serve them."""
        for storage, linear in zip(self._storages, (mlp.down_proj, mlp.gate_up_proj), strict=True):
            if storage is not None:
                keep_copy(linear, storage)

    def of(self, mlp: Any) -> tuple[ExpertWeights, Tensor | None]:
        """The expert's weights, and those of its gate if it has one."""
        linears, gate = (mlp.gate_up_proj, mlp.down_proj), getattr(mlp, "expert_gate", None)
        if copies := list(filter(None, map(copy_of, linears))):
            banks = [part for pair in zip(*(copy.projection()._parts for copy in copies), strict=True) for part in pair]
        else:
            banks = [*map(weight_of, linears), *map(scale_of, linears if self.format.name != "float" else ())]
        return ExpertWeights._unchecked(self._layout, [bank[None] for bank in banks]), gate and gate.weight
