"""Reading one of vLLM's shared MLPs as an `ExpertWeights` of one expert, with no copy."""

from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.formats.fp8 import Fp8Block
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.block.router import is_plain_gate
from tilestep.integrations.vllm.layer.linears import format_of, scale_of, weight_of
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.layout import Layout


class ServedShared:
    """It holds no tensor. Raises Unsupported for an MLP that we cannot read."""

    def __init__(self, mlp: Any) -> None:
        if not (symbols.QWEN_MLP.is_class_of(mlp) or symbols.DEEPSEEK_MLP.is_class_of(mlp)):
            raise Unsupported(f"the shared expert is of another kind, {type(mlp).__name__}")
        if mlp.down_proj.reduce_results and mlp.down_proj.tp_size > 1:
            raise Unsupported("the shared expert sums over the ranks itself")
        gate = getattr(mlp, "expert_gate", None)
        if gate is not None and not (is_plain_gate(gate) and gate.bias is None):
            raise Unsupported("the shared expert's gate is not a plain float one")
        format = format_of(mlp.down_proj, "the shared expert")
        if format_of(mlp.gate_up_proj, "the shared expert") != format:
            raise Unsupported("the shared expert's projections have two formats")
        if isinstance(format, Fp8Block) and mlp.down_proj.input_size_per_partition % format.block_n:
            raise Unsupported("one of the shared expert's FP8 blocks holds both gate and up rows")
        if format.inputs and symbols.STRICT_SCHEME.get():
            raise Unsupported("VLLM_STRICT_QUANT_SCHEME is set, and we quantise the shared expert's inputs our own way")
        self._layout = Layout(format)

    def of(self, mlp: Any) -> tuple[ExpertWeights, Tensor | None]:
        """The weights, and the gate's."""
        linears, gate = (mlp.gate_up_proj, mlp.down_proj), getattr(mlp, "expert_gate", None)
        banks = [weight_of(linear) for linear in linears]
        if self._layout.format.name != "float":
            banks += map(scale_of, linears)
        return ExpertWeights._unchecked(self._layout, [bank[None] for bank in banks]), gate and gate.weight
