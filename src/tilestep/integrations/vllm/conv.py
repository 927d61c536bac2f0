"""vLLM's conv functions: one pair for its GPU kernels, and one for its CPU code, whose conventions differ."""

import logging
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.layers import ConvLayer
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.vllm import describe, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings
from tilestep.recurrent.conv import api

Function = Callable[..., Tensor]

_PREFILL, _UPDATE = "causal_conv1d_fn", "causal_conv1d_update"
_PAD_SLOT = -1
_NULL_BLOCK = 0
# The CPU functions take any keyword. These are the ones that the adapters can follow or safely ignore.
_CPU_KEYWORDS = frozenset({"metadata", "validate_data", "null_block_id", "max_query_len"})


def install(settings: Settings, patches: Patches) -> None:
    """Replace vLLM's functions."""
    tally.watch("conv_layers", _PREFILL, _UPDATE)
    if describe.policy("conv", settings).refusal(ConvLayer()):
        return
    if symbols.PLATFORM.get().is_cpu():
        seams = {
            cpu_prefill: [symbols.CPU_CONV_PREFILL, symbols.CPU_CONV_PREFILL_ENTRY],
            cpu_update: [symbols.CPU_CONV_UPDATE, symbols.CPU_CONV_UPDATE_ENTRY],
        }
    else:
        seams = {gpu_prefill: [symbols.CONV_PREFILL], gpu_update: [symbols.CONV_UPDATE]}
    for adapt, names in seams.items():
        functions = [name.get() for name in names if name.exists]
        for function in functions:
            patches.rebind(function, wraps(function)(adapt(functions[0], settings.backend)))


def count_layers(layers: Iterable[Any], settings: Settings) -> None:
    """Count the layers that have a conv which the `gdn` part does not run. This part is not asked about each."""
    reason = describe.policy("conv", settings).refusal(ConvLayer())
    for layer in layers:
        has_conv = isinstance(layer, symbols.MAMBA_LAYER.get()) and any("conv" in n for n, _ in layer.named_children())
        if has_conv and not hasattr(layer, "_tilestep"):
            if reason:
                tally.hand_back("conv_layers", reason, logging.INFO)
            else:
                tally.serve("conv_layers")


def _head(tensor: Tensor | None, length: int) -> Any:
    """vLLM passes whole persistent buffers, and reads only as many entries as the batch has."""
    return tensor if tensor is None or tensor.shape[0] <= length else tensor[:length]


def _per_sequence(tensor: Tensor | None, sequences: int) -> Any:
    """Prefill reads a table of lines or flags by its first column."""
    return _head(tensor[:, 0] if tensor is not None and tensor.dim() == 2 else tensor, sequences)


def gpu_prefill(stock: Function, backend: str | None = None) -> Function:

    def causal_conv1d_fn(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        conv_states: Tensor,
        query_start_loc: Tensor,
        cache_indices: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        activation: str | None = "silu",
        pad_slot_id: int = _PAD_SLOT,
        null_block_id: int = _NULL_BLOCK,
        metadata: Any = None,
        validate_data: bool = False,
    ) -> Tensor:
        """`metadata` is vLLM's launch plan, which these kernels do without. Arguments are always validated."""
        sequences = query_start_loc.shape[0] - 1
        lines, resumes = _per_sequence(cache_indices, sequences), _per_sequence(has_initial_state, sequences)
        null = None if lines is None else null_block_id

        def ours() -> Tensor:
            return api.causal_conv1d_fn(
                x, weight, bias, conv_states, query_start_loc=query_start_loc, cache_indices=lines,
                has_initial_state=resumes, activation=activation, pad_slot_id=pad_slot_id, null_block_id=null,
                backend=backend,
            )  # fmt: skip

        if (result := tally.attempt(_PREFILL, ours)) is not None:
            return result
        return stock(
            x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, activation, pad_slot_id,
            null_block_id, metadata, validate_data,
        )  # fmt: skip

    return causal_conv1d_fn


def gpu_update(stock: Function, backend: str | None = None) -> Function:

    def causal_conv1d_update(
        x: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: bool | str | None = None,
        conv_state_indices: Tensor | None = None,
        num_accepted_tokens: Tensor | None = None,
        query_start_loc: Tensor | None = None,
        max_query_len: int = -1,
        null_block_id: int = _NULL_BLOCK,
        validate_data: bool = False,
        out: Tensor | None = None,
        **launch_hints: Any,
    ) -> Tensor:
        """Without `out`, the result overwrites x, unless x and the state have different dtypes."""
        # In a packed batch it is the indices, not query_start_loc, that say how many sequences there are.
        batch = (x if query_start_loc is None or conv_state_indices is None else conv_state_indices).shape[0]

        def ours() -> Tensor:
            return api.causal_conv1d_update(
                x, conv_state, weight, bias, activation=activation, conv_state_indices=_head(conv_state_indices, batch),
                num_accepted_tokens=_head(num_accepted_tokens, batch), max_query_len=max_query_len,
                query_start_loc=_head(query_start_loc, batch + 1),
                null_block_id=None if conv_state_indices is None else null_block_id,
                out=x if out is None and x.dtype == conv_state.dtype else out, backend=backend,
            )  # fmt: skip

        if (result := tally.attempt(_UPDATE, ours)) is not None:
            return result
        return stock(
            x, conv_state, weight, bias, activation, conv_state_indices, num_accepted_tokens, query_start_loc,
            max_query_len, null_block_id, validate_data, out, **launch_hints,
        )  # fmt: skip

    return causal_conv1d_update


def _refuse_keywords(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if value is not None and name not in _CPU_KEYWORDS:
            raise Unsupported(f"{name} is given, which tilestep does not take on vLLM's CPU path")


def cpu_prefill(stock: Function, backend: str | None = None) -> Function:

    def causal_conv1d_fn_cpu(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        conv_states: Tensor,
        query_start_loc: Tensor,
        cache_indices: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        activation: str | None = "silu",
        pad_slot_id: int = _PAD_SLOT,
        **kwargs: Any,
    ) -> Tensor:
        """Line 0 is a real line here, whatever `null_block_id` says."""
        sequences = query_start_loc.shape[0] - 1
        lines, resumes = _per_sequence(cache_indices, sequences), _per_sequence(has_initial_state, sequences)

        def ours() -> Tensor:
            _refuse_keywords(kwargs)
            return api.causal_conv1d_fn(
                x, weight, bias, conv_states, query_start_loc=query_start_loc, cache_indices=lines,
                has_initial_state=resumes, activation=activation, pad_slot_id=pad_slot_id, backend=backend,
            )  # fmt: skip

        if (result := tally.attempt(_PREFILL, ours)) is not None:
            return result
        return stock(
            x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, activation, pad_slot_id,
            **kwargs,
        )  # fmt: skip

    return causal_conv1d_fn_cpu


def cpu_update(stock: Function, backend: str | None = None) -> Function:

    def causal_conv1d_update_cpu(
        x: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: bool | str | None = None,
        conv_state_indices: Tensor | None = None,
        query_start_loc: Tensor | None = None,
        pad_slot_id: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Returns a new tensor, and leaves x alone."""
        null = kwargs.get("null_block_id") if pad_slot_id is None else pad_slot_id

        def ours() -> Tensor:
            _refuse_keywords({**kwargs, "query_start_loc": query_start_loc})
            if conv_state.shape[-1] >= weight.shape[-1]:
                raise Unsupported("conv_state has spare columns, and vLLM's CPU code keeps its history in other ones")
            lines = _head(conv_state_indices, x.shape[0])
            return api.causal_conv1d_update(
                x, conv_state, weight, bias, activation=activation, conv_state_indices=lines,
                null_block_id=_NULL_BLOCK if null is None else null, backend=backend,
            )  # fmt: skip

        if (result := tally.attempt(_UPDATE, ours)) is not None:
            return result
        return stock(
            x, conv_state, weight, bias, activation, conv_state_indices, query_start_loc, pad_slot_id, **kwargs
        )

    return causal_conv1d_update_cpu
