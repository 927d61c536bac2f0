"""The `conv` part: the two `fla_npu` functions that vLLM Ascend's delta-rule layer calls.

They keep channels last: x is [tokens, channels], the weight [width, channels] and the pool [lines, columns, channels].
"""

import logging
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.layers import ConvLayer
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.self_check import Trial, noise
from tilestep.integrations.vllm_ascend import symbols
from tilestep.integrations.vllm_ascend.part import BACKEND, Part, policy_for
from tilestep.recurrent.conv import api

Function = Callable[..., Tensor]

_LAYERS = "conv_layers"
_TOLERANCE = 0.02  # The engine may round each product to bf16, by up to 0.4%.
_PROMPTS, _LINES = (200, 2, 54), (3, 1, 2)


class Conv(Part):
    """Other models call `fla_npu` in other ways, so we replace the names in one module alone."""

    def install(self, patches: Patches) -> None:
        self._passed: set[Hashable] = set()
        self._stock_prefill, self._stock_update = symbols.CONV_PREFILL.get(), symbols.CONV_UPDATE.get()
        self.tally.watch(_LAYERS)
        for symbol, ours in ((symbols.CONV_PREFILL, _prefill), (symbols.CONV_UPDATE, _update)):
            self.tally.watch(symbol.name)
            patches.set(symbols.CONV_CALLER.get(), symbol.name, partial(self._call, symbol.name, ours, symbol.get()))

    def _call(self, name: str, ours: Function, stock: Function, /, *arguments: Any, **keywords: Any) -> Tensor:
        result = self.tally.attempt(name, lambda: ours(self._require_passed, *arguments, **keywords), logging.INFO)
        return stock(*arguments, **keywords) if result is None else result

    def _require_passed(self, kind: Hashable) -> None:
        if kind not in self._passed:
            raise Unsupported("this kind of conv has not passed the self-check")

    def take_layers(self, layers: Collection[Any], runner: Any) -> None:
        for layer in layers:
            if isinstance(layer, symbols.CONV_LAYER.get()):
                self.tally.attempt(_LAYERS, partial(self._take, layer), logging.INFO)

    def _take(self, layer: Any) -> None:
        weight, pool = symbols.CONV_WEIGHT.get()(layer), layer.kv_cache[0]
        policy_for(weight).require(ConvLayer())
        if pool.dim() != 3 or pool.shape[2] != weight.shape[1]:
            raise Unsupported("its pool is not [lines, columns, channels]")
        kind = _kind(weight, layer.conv1d.bias, pool, "silu" if layer.activation else None)
        self.check.require("the conv", kind, partial(self._trials, layer, weight, pool), _TOLERANCE)
        self._passed.add(kind)

    def _trials(self, layer: Any, weight: Tensor, real_pool: Tensor) -> Iterator[Trial]:
        """The layer's own calls, on a small pool with the strides of the real one, which is never touched."""
        channels, shape, head = weight.shape[1], (len(_LINES) + 1, *real_pool.shape[1:]), layer.head_k_dim
        pool = real_pool.new_empty_strided(shape, real_pool.stride()).copy_(noise(*shape, like=real_pool))
        indices = partial(torch.tensor, dtype=torch.int32, device=pool.device)
        common = {"bias": layer.conv1d.bias, "activation": "silu" if layer.activation else None, "null_block_id": 0}

        def trial(step: str, ours: Function, stock: Function, lengths: Any, *operands: Tensor, **own: Any) -> Trial:
            x = noise(sum(lengths), channels, like=weight)

            def run(function: Function) -> Tensor:
                out = {"out": torch.zeros_like(x)} if ours is _update else {}
                return function(
                    x, *operands, query_start_loc=indices([0, *accumulate(lengths)]), **common, **own, **out
                )

            unchecked, step = partial(ours, lambda kind: None), f"{step} of {len(x)} tokens"
            return Trial(step=step, ours=partial(run, unchecked), theirs=partial(run, stock), states=[pool[1:]])

        update = partial(trial, conv_state_indices=indices(_LINES))
        yield update("a decode step", _update, self._stock_update, (1, 1, 1), pool, weight, max_query_len=1)
        if (most := layer.num_spec + 1) > 1:
            drafts = {"max_query_len": most, "num_accepted_tokens": indices([most, 1, 2])}
            yield update("a speculative step", _update, self._stock_update, (most, most, 1), pool, weight, **drafts)
        yield trial(
            "a prefill", _prefill, self._stock_prefill, _PROMPTS, weight, conv_states=pool, pad_slot_id=-1,
            cache_indices=indices(_LINES), has_initial_state=indices([1, 1, 0]).bool(),
            head_num=channels // head if head == layer.head_v_dim and head % 16 == 0 else 0,
        )  # fmt: skip


def _kind(weight: Tensor, bias: Tensor | None, pool: Tensor, activation: str | None) -> Hashable:
    return weight.shape, weight.dtype, bias is None, pool.shape[1:], pool.stride(), pool.dtype, activation


def _refuse_other_forms(x: Tensor, others: Collection[Any], *needed: object) -> None:
    """We know what `fla_npu` does only for the calls that the layer makes today, and so assume none of its defaults."""
    if others or x.dim() != 2 or any(value is None for value in needed):
        raise Unsupported("the call has other arguments than those of vLLM Ascend's delta-rule layer")


def _prefill(
    require_passed: Callable[[Hashable], None],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *more: Any,
    conv_states: Any = None,
    query_start_loc: Any = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int | None = None,
    null_block_id: int | None = None,
    head_num: int = 0,
    **others: Any,
) -> Tensor:
    """Returns [tokens, channels] or, with `head_num`, a contiguous [head_num, tokens, channels / head_num]."""
    _refuse_other_forms(x, [*more, *others], conv_states, query_start_loc, cache_indices, pad_slot_id, null_block_id)
    require_passed(_kind(weight, bias, conv_states, activation))
    if head_num and x.shape[1] % head_num:
        raise Unsupported(f"head_num is {head_num}, which does not divide the {x.shape[1]} channels")
    out = x.new_empty(x.shape)
    api.causal_conv1d_fn(
        x.t(), weight.t(), bias, conv_states.mT, query_start_loc=query_start_loc, cache_indices=cache_indices,
        has_initial_state=has_initial_state, activation=activation, pad_slot_id=pad_slot_id,
        null_block_id=null_block_id, out=out.t(), backend=BACKEND,
    )  # fmt: skip
    return out.unflatten(1, (head_num, -1)).transpose(0, 1).contiguous() if head_num else out


def _update(
    require_passed: Callable[[Hashable], None],
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    *more: Any,
    bias: Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> Tensor:
    _refuse_other_forms(x, [*more, *others], conv_state_indices, query_start_loc, null_block_id, out)
    require_passed(_kind(weight, bias, conv_state, activation))
    return api.causal_conv1d_update(
        x, conv_state.mT, weight.t(), bias, activation=activation, conv_state_indices=conv_state_indices,
        num_accepted_tokens=num_accepted_tokens, query_start_loc=query_start_loc, max_query_len=max_query_len,
        null_block_id=null_block_id, out=out, backend=BACKEND,
    )  # fmt: skip
