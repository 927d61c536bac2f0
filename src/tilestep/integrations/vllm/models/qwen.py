"""Qwen3-Next and Qwen3.5: a delta rule or gated attention, and then a MoE block or a dense MLP."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.decoder import DecoderSpec, Sublayer
from tilestep.integrations.vllm import reasons, symbols
from tilestep.integrations.vllm.layer.modules import sublayer
from tilestep.integrations.vllm.models.family import Family


def _mixer(layer: Any) -> Sublayer:
    norm = layer.input_layernorm
    if layer.layer_type != "linear_attention":
        attention = layer.self_attn
        around = [attention.qkv_proj], attention.o_proj
        # Only the model that torch.compile does not trace has the first of these.
        if attention.use_fused_output_gate and attention.attn_output_gate:
            return sublayer(norm, _attend, *around)._replace(gating=partial(_fused_gate, symbols.OUTPUT_GATE.get()))
        return sublayer(norm, _attend_and_gate, *around)
    mixer = layer.linear_attn
    # Only our `gdn` part sends every kind of step through one op that takes the projections as they are.
    if not hasattr(mixer, "_tilestep"):
        return sublayer(norm, _whole_delta_rule)
    core = partial(_delta_rule, symbols.ENCODE_LAYER_NAME.get())
    return sublayer(norm, core, [mixer.in_proj_qkvz, mixer.in_proj_ba], mixer.out_proj)


def _attend(layer: Any, positions: Tensor, qkv: Tensor) -> tuple[Tensor, Any]:
    *heads, gate = layer.self_attn._project_qkv_gate(qkv, positions)
    return layer.self_attn.attn(*heads), gate


def _attend_and_gate(layer: Any, positions: Tensor, qkv: Tensor) -> Tensor:
    out, gate = _attend(layer, positions, qkv)
    return out if gate is None else out * gate.sigmoid()


def _fused_gate(stock: Any, x: Tensor, gate: Tensor) -> Tensor:
    gated = stock(x, gate)
    return gated[0] if isinstance(gated, tuple) else gated  # It may come with a scale, which is None here.


def _delta_rule(encode_name: Any, layer: Any, positions: Tensor, qkvz: Tensor, ba: Tensor) -> Tensor:
    return run_delta_rule(encode_name, layer.linear_attn, qkvz, ba)


def run_delta_rule(encode_name: Any, mixer: Any, qkvz: Tensor, ba: Tensor) -> Tensor:
    """All that lies between the projections of a mixer that our `gdn` part serves."""
    out = qkvz.new_empty(qkvz.shape[0], mixer.num_v_heads // mixer.tp_size, mixer.head_v_dim)
    torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(qkvz, ba, out, layer_name=encode_name(mixer.prefix))
    return out.flatten(1)


def _whole_delta_rule(layer: Any, positions: Tensor, normed: Tensor) -> Tensor:
    return layer.linear_attn(normed)


def _mlp(layer: Any) -> Sublayer:
    norm, mlp = layer.post_attention_layernorm, layer.mlp
    if symbols.QWEN_MLP.is_class_of(mlp) and mlp.expert_gate is None:
        return sublayer(norm, _gate_and_up, [mlp.gate_up_proj], mlp.down_proj)._replace(swiglu=mlp.act_fn)
    return sublayer(norm, _whole_mlp)


def _gate_and_up(layer: Any, positions: Tensor, gate_up: Tensor) -> Tensor:
    return gate_up


def _whole_mlp(layer: Any, positions: Tensor, normed: Tensor) -> Tensor:
    return layer.mlp(normed)


def _obstacle(layer: Any) -> str | None:
    norms = layer.input_layernorm, layer.post_attention_layernorm
    if layer.layer_scale or not all(any(kind.is_class_of(norm) for kind in symbols.QWEN_NORMS) for norm in norms):
        return "it has a layer scale, or its own kind of norm"
    return reasons.TOKENS_SHARED_OUT if layer.use_attn_reduce_scatter_for_moe else None


def _registered(layer: Any) -> tuple[Any, str]:
    if layer.layer_type == "linear_attention":
        return layer.linear_attn, layer.linear_attn.prefix
    return layer.self_attn.attn, layer.self_attn.attn.layer_name


QWEN = Family(
    decoders={symbols.NVIDIA_QWEN3_5_DECODER: False, symbols.QWEN3_5_DECODER: True, symbols.QWEN3_NEXT_DECODER: True},
    spec=DecoderSpec(gemma_norm=True, mixer=_mixer, mlp=_mlp),
    obstacle=_obstacle,
    has_experts=lambda layer: hasattr(layer.mlp, "experts"),
    registered=_registered,
)
