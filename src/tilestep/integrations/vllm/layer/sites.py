"""The places in a decoder layer where a norm, some projections, or both are one call of our operator."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._runtime.operator import planning
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.layer.linears import format_of, kernel_of, projection_of
from tilestep.linear.api import add_rms_norm, norm_linear

FEW_TOKENS = 64  # A larger batch takes vLLM's matmuls.
CALLS, PROJECTIONS = "norm_linear", "layer_projections"


class Site:
    """It holds vLLM's modules and none of their tensors. `owner` is a name in vLLM's table of layers.

    In a `compiled` model the batch's size cannot choose a branch, so there the site is one opaque op.
    """

    def __init__(
        self, norm: Any, linears: Sequence[Any], owner: str, number: int, compiled: bool, backend: Any
    ) -> None:
        self._norm, self._linears, self._owner, self._number, self._backend = norm, linears, owner, number, backend
        self._widths, self._warm = [linear.output_size_per_partition for linear in linears], False
        self._encode = symbols.ENCODE_LAYER_NAME.get()
        try:
            self._keys: list[str] | None = [_key_of(linear, compiled) for linear in linears]
        except Unsupported as reason:
            self._hand_back(str(reason))
            return
        for linear in linears:
            linear._cpu_skip_gemm_dispatch = True  # On a CPU, vLLM would otherwise free the weight once it is packed.

    def confirm(self) -> None:
        """Keep the projections only if we can read them as vLLM has left them after loading."""
        try:
            for projection in map(projection_of, self._linears, self._keys or ()):
                projection._check("its ")
        except Unsupported as reason:
            self._hand_back(f"vLLM has its own layout of a projection ({reason})")
        for _ in self._keys or ():
            tally.serve(PROJECTIONS)

    def _hand_back(self, reason: str) -> None:
        self._keys = None
        for _ in self._linears:
            tally.hand_back(PROJECTIONS, reason, logging.INFO)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
        """Each projection's result or, if there are none, the norm's. Then the residual from here on."""
        if self._keys is None:
            normed, total = self._vllms_norm(x, residual)
            return self._vllms_linears(normed), total
        if not torch.compiler.is_compiling():
            return self.run(x, residual)
        results = torch.ops.vllm.tilestep_site(x, residual, self._widths, self._encode(self._owner), self._number)
        return (results, x) if residual is None else (results[:-1], results[-1])

    def run(self, x: Tensor, residual: Tensor | None) -> tuple[list[Tensor], Tensor]:
        if not self._warm:
            self.warm_up(x, residual is not None)
        norm, total = self._norm, x
        if self._reduces(residual is not None):  # vLLM's norm sums over the ranks too.
            (x, total), residual, norm = self._vllms_norm(x, residual), None, None
        few = len(x) <= FEW_TOKENS and bool(self._linears)
        if few or norm is not None:
            if not (results := tally.attempt(CALLS, lambda: self._call(x, residual, norm, few))):
                if norm is not None:
                    x, total = self._vllms_norm(x, residual)
                return self._vllms_linears(x), total
            total = total if residual is None else results[1]
            if few:
                return results[0], total
            x = results[0]
        return self._vllms_linears(x), total

    def warm_up(self, like: Tensor, has_residual: bool) -> None:
        """`like` has the activations' dtype and device. A call that would be refused says so when it comes."""
        self._warm = True
        if self._keys is None:
            return
        x = like.new_empty(1, self._linears[0].input_size_per_partition if self._linears else len(self._norm.weight))
        norm = None if self._reduces(has_residual) else self._norm
        residual = x if norm is not None and has_residual else None
        with suppress(Unsupported), planning():
            if self._linears:
                self._call(x, residual, norm, True)
            if norm is not None:
                self._call(x, residual, norm, False)

    def _reduces(self, has_residual: bool) -> bool:
        return has_residual and getattr(self._norm, "reduce_inputs", False)

    def _call(self, x: Tensor, residual: Tensor | None, norm: Any, projects: bool) -> Any:
        weight, eps = (None, 1e-6) if norm is None else (norm.weight, norm.variance_epsilon)
        options: Any = {"residual": residual, "eps": eps, "gemma": True, "static_weights": True}
        if not projects:
            return add_rms_norm(x, norm.weight, **options, backend=self._backend)
        projections = list(map(projection_of, self._linears, self._keys or ()))
        return norm_linear(x, projections, weight, **options, backend=self._backend)

    def _vllms_norm(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if self._norm is None:
            return x, x
        if hasattr(self._norm, "forward_fused"):
            return self._norm.forward_fused(x, residual, None)[1:]
        return (self._norm(x), x) if residual is None else self._norm(x, residual)

    def _vllms_linears(self, x: Tensor) -> list[Tensor]:
        """With no sum over the ranks."""
        return [linear.quant_method.apply(linear, x, bias=linear.bias) for linear in self._linears] or [x]


def _key_of(linear: Any, compiled: bool) -> str:
    key, quantizer = format_of(linear, "a projection").key, getattr(kernel_of(linear), "quant_fp8", None)
    if compiled and quantizer is not None and not quantizer.enabled():
        raise Unsupported("a projection's inputs are quantised by code that torch.compile must see")
    return key


@cache
def register_op() -> None:
    """The op finds its site by name when it runs, so one compiled graph serves every layer."""
    context, resolve = symbols.FORWARD_CONTEXT.get(), symbols.RESOLVE_LAYER_NAME.get()

    def run(x: Tensor, residual: Tensor | None, widths: list[int], owner: Any, number: int) -> list[Tensor]:
        site = context().no_compile_layers[resolve(owner)]._tilestep_sites[number]
        results, total = site.run(x, residual)
        return results if residual is None else [*results, total]

    def fake(x: Tensor, residual: Tensor | None, widths: list[int], owner: Any, number: int) -> list[Tensor]:
        every = [*(widths or x.shape[1:]), *(() if residual is None else x.shape[1:])]
        return [x.new_empty(x.shape[0], width) for width in every]

    run.__annotations__["owner"] = symbols.LAYER_NAME_TYPE.get()
    symbols.REGISTER_OP.get()("tilestep_site", run, fake_impl=fake)
