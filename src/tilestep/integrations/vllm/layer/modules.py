"""vLLM's norms and linear layers, as the sites of a `Decoder` use them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.decoder import Sublayer
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.linears import format_of, projection_of
from tilestep.linear.projection import Projection


class VllmNorm:
    def __init__(self, module: Any) -> None:
        self.module, self.eps = module, module.variance_epsilon

    @property
    def weight(self) -> Tensor:
        return self.module.weight

    @property
    def sums_ranks(self) -> bool:
        return getattr(self.module, "reduce_inputs", False)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if hasattr(self.module, "forward_fused"):
            return self.module.forward_fused(x, residual, None)[1:]
        return (self.module(x), x) if residual is None else self.module(x, residual)


class VllmLinear:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.in_features, self.out_features = module.input_size_per_partition, module.output_size_per_partition
        self.obstacle: str | None = None
        try:
            self.key = format_of(module, "a projection").key
        except Unsupported as reason:
            self.obstacle = str(reason)

    def projection(self) -> Projection:
        return projection_of(self.module, self.key)

    def __call__(self, x: Tensor) -> Tensor:
        return self.module.quant_method.apply(self.module, x, bias=self.module.bias)


def sublayer(norm: Any, core: Callable[..., Tensor], inputs: Sequence[Any] = (), output: Any = None) -> Sublayer:
    """A `Sublayer` from vLLM's norm, its column-parallel `inputs` and its row-parallel `output`."""
    if output is None:
        return Sublayer(VllmNorm(norm), core, list(map(VllmLinear, inputs)))
    if output.bias is not None:
        raise Unsupported("an output projection has a bias")
    reduce = symbols.ALL_REDUCE.get() if output.reduce_results and output.tp_size > 1 else None
    return Sublayer(VllmNorm(norm), core, list(map(VllmLinear, inputs)), VllmLinear(output), reduce)
