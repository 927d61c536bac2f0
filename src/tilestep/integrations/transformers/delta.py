"""Running a Qwen delta-rule layer through our operators, on transformers' own cache."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilestep._core.checks import FLOATS
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.transformers.gradients import without_backward
from tilestep.recurrent.gated_delta.api import gated_delta_fn, gated_delta_update, prefill_refusal
from tilestep.recurrent.gated_delta.heads import GATES, MAX_HEAD_DIM, Heads
from tilestep.recurrent.gated_delta.torch_backend import split_projections
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights

_LAYERS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
_PARAMETERS = [f"self hidden_states {cache} attention_mask kwargs" for cache in ("cache", "cache_params")]
_PACKING = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")


def is_delta_layer(module: Any) -> bool:
    kind = type(module)
    return (
        kind.__name__ in _LAYERS
        and kind.__module__.startswith("transformers.models.")
        and " ".join(inspect.signature(kind.forward).parameters) in _PARAMETERS
        and max(module.head_k_dim, module.head_v_dim) <= MAX_HEAD_DIM
        and module.activation is not None
    )


def delta_forward(
    module: nn.Module, conv_only: Callable[..., Tensor], tally: Tally, whole: Tally, backend: str | None
) -> Callable[..., Tensor]:
    """The layer's new forward. A call that it hands back runs `conv_only`, the stock one with our conv.

    A served call counts in `tally` as a conv, and in `whole` as a delta rule.
    """
    torch.compiler.assume_constant_result(prefill_refusal)  # Not at its definition, since this imports Triton.
    without_padding = sys.modules[type(module).__module__].apply_mask_to_padding_states

    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        named = ("cache", "attention_mask")[: len(arguments)]  # While torch 2.7 traces, every zip is strict.
        given = {**dict(zip(named, arguments[: len(named)], strict=True)), **keywords}
        cache = given.get("cache", given.get("cache_params"))
        if reason := _refusal(self, hidden_states, cache, given, backend):
            whole.hand_back("delta", reason)
            return conv_only(self, hidden_states, *arguments, **keywords)
        tally.serve("conv")
        whole.serve("delta")
        qkvz, ba = _project(self, without_padding(hidden_states, given.get("attention_mask")))
        weights = _weights(self)
        y = _run(qkvz.detach(), ba.detach(), weights, cache, self.layer_idx, backend)
        return self.out_proj(without_backward(y, qkvz, ba, *weights._operands()[:-1]))

    return forward


def _refusal(layer: Any, hidden_states: Tensor, cache: Any, given: dict[str, Any], backend: str | None) -> str | None:
    norm = layer.norm
    if any(given.get(name) is not None for name in _PACKING):
        return "its sequences are packed"
    if cache is not None and not hasattr(cache.layers[layer.layer_idx], "recurrent_states"):
        return "its cache is of a kind that we do not know"
    if cache is not None and cache.layers[layer.layer_idx].record_past:
        return "its cache records past states, as assisted generation does"
    if (
        type(norm).__module__ != type(layer).__module__
        or norm.activation not in GATES
        or type(layer.conv1d) is not nn.Conv1d
    ):
        return "its norm or its conv has an adapter, or was replaced"
    if norm._forward_hooks or norm._forward_pre_hooks:
        return "its norm has a hook"
    own = (layer.conv1d.weight, layer.A_log, layer.dt_bias, norm.weight)
    if any(type(each) is not nn.Parameter or each.device != hidden_states.device for each in own):
        return "some of its weights are offloaded, sharded or on another device"
    if any(each.dtype not in FLOATS for each in (hidden_states, *own)):
        return "it is not in fp32, bf16 or fp16"
    decodes = hidden_states.shape[1] == 1 and cache is not None and cache.has_previous_state(layer.layer_idx, 0)
    return None if decodes else prefill_refusal(backend, hidden_states.device)


def _project(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if hasattr(layer, "in_proj_qkvz"):
        return layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    qkvz = torch.cat([layer.in_proj_qkv(x), layer.in_proj_z(x)], 2)
    return qkvz, torch.cat([layer.in_proj_b(x), layer.in_proj_a(x)], 2)


def _weights(layer: Any) -> GatedDeltaWeights:
    """They are read at each call, so that they follow every change."""
    sizes = layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    norm, conv = layer.norm, layer.conv1d
    heads = Heads(*sizes, norm.variance_epsilon, norm.activation, hasattr(layer, "in_proj_qkvz"), False)
    return GatedDeltaWeights._unchecked(conv.weight[:, 0], layer.A_log, layer.dt_bias, norm.weight, conv.bias, heads)


def _run(qkvz: Tensor, ba: Tensor, weights: GatedDeltaWeights, cache: Any, index: int, backend: str | None) -> Tensor:
    """The cache has a line for each sequence. Its state is [Hv, K, V], and its conv state has a spare first column."""
    (batch, length, _), heads, width = qkvz.shape, weights._heads, weights._width
    qkvz, ba, lines = qkvz.flatten(0, 1), ba.flatten(0, 1), torch.arange(batch, dtype=torch.int32, device=qkvz.device)
    if resumes := cache is not None and cache.has_previous_state(index, 0):
        history, states = cache.layers[index].conv_states[0][..., 1:], cache.layers[index].recurrent_states[0].mT
    else:
        history = qkvz.new_empty((batch, heads.conv_dim, width - 1))
        states = qkvz.new_empty((batch, heads.num_v_heads, heads.head_v_dim, heads.head_k_dim), dtype=torch.float32)
    if resumes and length == 1:
        y = gated_delta_update(qkvz, ba, weights, history, states, lines, backend=backend)
        if hasattr(cache, "increase_count"):  # Later releases count a layer's tokens.
            cache.increase_count(index, 0)
        return y.unflatten(0, (batch, 1))
    starts = torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=qkvz.device)
    flags = torch.ones_like(lines, dtype=torch.bool) if resumes else None
    # The cache makes its own new conv state, from the old one.
    history = history.clone(memory_format=torch.contiguous_format)
    y = gated_delta_fn(qkvz, ba, weights, history, states, starts, lines, flags, backend=backend)
    if cache is not None:
        inputs = split_projections(heads, qkvz, ba)[0].unflatten(0, (batch, length)).mT
        cache.update_conv_state(inputs, index, conv_kernel_size=width)
        if not resumes:
            cache.update_recurrent_state(states.mT, index)
    return y.unflatten(0, (batch, length))
