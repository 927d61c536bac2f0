"""A site as one opaque torch op, since in a compiled model the batch's size cannot choose between two matmuls."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.sites import Results, Site
from tilestep.integrations.vllm import symbols


def make_opaque(sites: Sequence[Site], owner: Any, name: str) -> None:
    """The op finds its site by `owner`'s name in vLLM's table of layers, so one compiled graph serves every layer."""
    _register_op()
    owner._tilestep_sites = sites
    for number, site in enumerate(sites):
        site.opaque = _Call(name, number, [linear.out_features for linear in site.linears])


class _Call:
    def __init__(self, owner: str, number: int, widths: list[int]) -> None:
        self._owner, self._number, self._widths = owner, number, widths
        self._encode = symbols.ENCODE_LAYER_NAME.get()

    def __call__(self, x: Tensor, residual: Tensor | None) -> Results:
        results = torch.ops.vllm.tilestep_site(x, residual, self._widths, self._encode(self._owner), self._number)
        return (results, x) if residual is None else (results[:-1], results[-1])


@cache
def _register_op() -> None:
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
