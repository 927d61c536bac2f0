"""vLLM's norms and linear layers, as the sites of a `Decoder` use them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.decoder import Sublayer
from tilestep.integrations.vllm import reasons, symbols
from tilestep.integrations.vllm.copies import copy_of
from tilestep.integrations.vllm.four_bit import storage_of
from tilestep.integrations.vllm.linears import format_of, projection_of
from tilestep.integrations.vllm.moe.schemes import Storage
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
        self.storage: Storage | None = None  # Only a 4-bit layer has one. We can read it only through a copy.
        try:
            self.storage = storage_of(module, "a projection")
            self.key = (self.storage.format if self.storage else format_of(module, "a projection")).key
        except Unsupported as reason:
            self.obstacle = str(reason)

    def projection(self) -> Projection:
        if self.storage is not None and copy_of(self.module) is None:
            raise Unsupported(reasons.own_layout("a projection"))
        return projection_of(self.module, self.key)

    def __call__(self, x: Tensor) -> Tensor:
        return self.module.quant_method.apply(self.module, x, bias=self.module.bias)


def sublayer(norm: Any, core: Callable[..., Any], inputs: Sequence[Any] = (), output: Any = None) -> Sublayer:
    """A `Sublayer` from vLLM's norm, its column-parallel `inputs` and its row-parallel `output`."""
    if output is None:
        return Sublayer(VllmNorm(norm), core, list(map(VllmLinear, inputs)))
    return Sublayer(VllmNorm(norm), core, list(map(VllmLinear, inputs)), VllmLinear(output), reduction_after(output))


def reduction_after(output: Any) -> Callable[[Tensor], Tensor] | None:
    """The sum over the ranks that a row-parallel layer takes of its product, if it takes one."""
    if output.bias is not None:
        raise Unsupported("an output projection has a bias")
    return symbols.ALL_REDUCE.get() if output.reduce_results and output.tp_size > 1 else None
