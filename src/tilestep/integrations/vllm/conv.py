"""The `conv` part: vLLM's conv functions for its GPU kernels and for its CPU code, whose conventions differ."""

import logging
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.layers import ConvLayer
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.rehearsal import is_rehearsing
from tilestep.integrations.common.symbols import Symbol
from tilestep.integrations.vllm import describe, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings
from tilestep.recurrent.conv import api

Function = Callable[..., Tensor]

LAYERS, PREFILL, UPDATE = "conv_layers", "causal_conv1d_fn", "causal_conv1d_update"
_PAD_SLOT = -1
_NULL_BLOCK = 0
# The CPU functions take any keyword. These are the ones that the adapters can follow or safely ignore.
_HARMLESS = frozenset({"metadata", "validate_data", "null_block_id", "max_query_len"})

sides: dict[str, tuple[Function, Function]] = {}  # For each operator, our function and vLLM's.
refusals: list[str] = []  # A call does not say which layer makes it, so one layer's failure hands them all back.


def install(settings: Settings, patches: Patches) -> None:
    """Replace vLLM's functions."""
    tally.watch(LAYERS, PREFILL, UPDATE)
    patches.callback(sides.clear)
    patches.callback(refusals.clear)
    if describe.policy("conv", settings).refusal(ConvLayer()):
        return
    if symbols.PLATFORM.get().is_cpu():
        _replace(patches, PREFILL, partial(prefill, settings.backend, False), *symbols.CPU_CONV_PREFILLS)
        _replace(patches, UPDATE, partial(_cpu_update, settings.backend), *symbols.CPU_CONV_UPDATES)
    else:
        _replace(patches, PREFILL, partial(prefill, settings.backend, True), symbols.CONV_PREFILL)
        _replace(patches, UPDATE, partial(gpu_update, settings.backend), symbols.CONV_UPDATE)


def _replace(patches: Patches, operator: str, ours: Function, *names: Symbol) -> None:
    """Make each of these functions call `ours`. A call that we refuse goes to the first of them, untouched."""
    functions = [name.get() for name in names if name.exists]
    stock = functions[0]
    sides[operator] = ours, stock
    for function in functions:

        @wraps(function)
        def adapter(*arguments: Any, **keywords: Any) -> Tensor:
            if refusals or is_rehearsing():  # In a rehearsal, only vLLM's side of a layer comes here.
                return stock(*arguments, **keywords)
            result = tally.attempt(operator, lambda: ours(*arguments, **keywords))
            return stock(*arguments, **keywords) if result is None else result

        patches.rebind(function, adapter)


def callers(layers: Iterable[Any]) -> list[Any]:
    """The layers that have a conv which the `gdn` part does not run."""
    mambas = (layer for layer in layers if isinstance(layer, symbols.MAMBA_LAYER.get()))
    return [layer for layer in mambas if convs_of(layer) and not hasattr(layer, "_tilestep")]


def convs_of(layer: Any) -> list[Any]:
    return [child for name, child in layer.named_children() if "conv" in name]


def count_layers(layers: Iterable[Any], settings: Settings) -> None:
    """This part is not asked about each layer."""
    refusal = describe.policy("conv", settings).refusal(ConvLayer()) or next(iter(refusals), None)
    for _ in callers(layers):
        if refusal:
            tally.hand_back(LAYERS, refusal, logging.INFO)
        else:
            tally.serve(LAYERS)


def launch_plan(starts: Tensor) -> dict[str, Any]:
    """The fields of a prefill's metadata that vLLM's GPU conv reads."""
    if not starts.is_cuda:
        return {}
    plan = symbols.PLAN_CONV.get()(starts.cpu(), device=starts.device)
    return dict(zip(("nums_dict", "batch_ptr", "token_chunk_offset_ptr"), plan, strict=True))


def _head(tensor: Tensor | None, length: int) -> Any:
    """vLLM passes whole persistent buffers, and reads only as many entries as the batch has."""
    return tensor if tensor is None or tensor.shape[0] <= length else tensor[:length]


def _per_sequence(tensor: Tensor | None, sequences: int) -> Any:
    """Prefill reads a table of lines or flags by its first column."""
    return _head(tensor[:, 0] if tensor is not None and tensor.dim() == 2 else tensor, sequences)


def _refuse_keywords(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if value is not None and name not in _HARMLESS:
            raise Unsupported(f"{name} is given, which tilestep does not take on vLLM's CPU path")


def prefill(
    backend: str | None,
    has_null_block: bool,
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
    **others: Any,
) -> Tensor:
    """Our kernels do without vLLM's launch plan, `metadata`. On a CPU, line 0 is a real line and no null block."""
    _refuse_keywords(others)
    sequences = query_start_loc.shape[0] - 1
    lines, resumes = _per_sequence(cache_indices, sequences), _per_sequence(has_initial_state, sequences)
    return api.causal_conv1d_fn(
        x, weight, bias, conv_states, query_start_loc=query_start_loc, cache_indices=lines, has_initial_state=resumes,
        activation=activation, pad_slot_id=pad_slot_id, backend=backend,
        null_block_id=null_block_id if has_null_block and lines is not None else None,
    )  # fmt: skip


def gpu_update(
    backend: str | None,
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
    return api.causal_conv1d_update(
        x, conv_state, weight, bias, activation=activation, conv_state_indices=_head(conv_state_indices, batch),
        num_accepted_tokens=_head(num_accepted_tokens, batch), query_start_loc=_head(query_start_loc, batch + 1),
        max_query_len=max_query_len, null_block_id=None if conv_state_indices is None else null_block_id,
        out=x if out is None and x.dtype == conv_state.dtype else out, backend=backend,
    )  # fmt: skip


def _cpu_update(
    backend: str | None,
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    pad_slot_id: int | None = None,
    **others: Any,
) -> Tensor:
    """On a CPU the result is a new tensor, and x is left alone."""
    _refuse_keywords({**others, "query_start_loc": query_start_loc})
    if conv_state.shape[-1] >= weight.shape[-1]:
        raise Unsupported("conv_state has spare columns, and vLLM's CPU code keeps its history in other ones")
    null = others.get("null_block_id") if pad_slot_id is None else pad_slot_id
    return api.causal_conv1d_update(
        x, conv_state, weight, bias, activation=activation, conv_state_indices=_head(conv_state_indices, x.shape[0]),
        null_block_id=_NULL_BLOCK if null is None else null, backend=backend,
    )  # fmt: skip
