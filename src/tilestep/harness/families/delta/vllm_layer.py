"""vLLM's whole path for a step of Qwen3.5: its own methods choose the kernels, on a layer with no projections."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tilestep.harness.cases import Arguments
from tilestep.harness.families.delta.cases import DeltaCase, UpdateCase
from tilestep.harness.families.delta.ring_cases import RING_POOLS, RingCase
from tilestep.integrations.common.patches import find
from tilestep.integrations.vllm.releases import spellings

MODULE = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
_NAME = "layer"


def bind(case: DeltaCase, given: Arguments) -> Callable[[], Tensor]:
    """Bind a step of vLLM's layer. The metadata is built beforehand, as the engine does once a step."""
    layer, qkvz, ba, weights = _layer(case, given), given["qkvz"], given["ba"], given["weights"]
    context = SimpleNamespace(attn_metadata={_NAME: metadata_of(case, given, layer.gdn_prefill_backend)})
    override = find("vllm.forward_context").override_forward_context
    norm = find("vllm.models.qwen3_5.common.fused_gdn_gated_norm").fused_gdn_gated_rms_norm

    def call() -> Tensor:
        out = qkvz.new_empty((len(qkvz), weights.num_v_heads, weights.head_v_dim))
        if weights.interleaved:
            *qkv, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
            x, z = torch.cat([part.flatten(1) for part in qkv], 1), z.flatten(1)
        else:
            (x, z), (b, a) = qkvz.tensor_split([len(weights.conv_weight)], 1), ba.chunk(2, 1)
        with override(context):
            if "num_accepted_tokens" in given and not layer.use_replayssm:
                layer._forward_core_fused_norm(x, b, a, z.unflatten(1, out.shape[1:]), out)
            else:
                layer._forward_core(x, b, a, out)
                flat = out.flatten(1)
                norm(flat, z, weights.norm_weight, flat, weights.eps, *out.shape[1:], True, weights.gate)
        return out.flatten(1)

    return call


@cache
def _prefill_op(key: int, value: int, dtype: torch.dtype) -> Any:
    """Build vLLM's prefill op, which picks FlashInfer or Triton by the card and the heads."""
    configs = find("vllm.config")
    config, text = configs.VllmConfig(), SimpleNamespace(linear_key_head_dim=key, linear_value_head_dim=value)
    config.model_config = SimpleNamespace(hf_text_config=text, dtype=dtype, model="")
    with configs.set_current_vllm_config(config):
        return find(MODULE).ChunkGatedDeltaRule()


def _layer(case: DeltaCase, given: Arguments) -> Any:
    module, weights, (k_heads, v_heads, key, value) = find(MODULE), given["weights"], case.heads
    layer = object.__new__(module.QwenGatedDeltaNetAttention)
    nn.Module.__init__(layer)
    chunked, conv_states = _prefill_op(key, value, case.dtype), given["conv_states"]
    fused = not weights.interleaved and key == value == 128 and module.supports_fused_mtp_decode()
    norm = {"weight": weights.norm_weight, "eps": weights.eps, "activation": weights.gate}
    vars(layer).update(
        prefix=_NAME, tp_size=1, num_k_heads=k_heads, num_v_heads=v_heads, head_k_dim=key, head_v_dim=value,
        key_dim=k_heads * key, value_dim=v_heads * value, A_log=weights.A_log, dt_bias=weights.dt_bias,
        conv1d=SimpleNamespace(weight=weights.conv_weight[:, None], bias=weights.conv_bias), activation="silu",
        norm=SimpleNamespace(**norm, bias=None, norm_before_gate=True), layer_norm_epsilon=weights.eps, beta_scale=1.0,
        kv_cache=(conv_states if module.is_conv_state_dim_first() else conv_states.mT, given["states"]),
        chunk_gated_delta_rule=chunked, gdn_prefill_backend=chunked.gdn_prefill_backend, use_replayssm=False,
        enable_packed_recurrent_decode=module.envs.VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE,
        gdn_decode_kernel="cuda" if fused else "triton",
    )  # fmt: skip
    if isinstance(case, RingCase):  # Only one layer of a model plans a decode step, so that is left out.
        pools = [*RING_POOLS, *["cursors"] * bool(spellings()["ring_cursors"])]
        vars(layer).update(
            kv_cache=(*layer.kv_cache, *(given[name] for name in pools)), use_replayssm=True,
            replayssm_buffer_len=case.window, num_spec=max(case.lengths) - 1, _plans_replayssm_decode=False,
        )  # fmt: skip
    return layer


def metadata_of(case: DeltaCase, given: Arguments, prefill_backend: str) -> Any:
    """Build vLLM's metadata for a case. A prefill's one-token sequences come first, as an engine's decodes do."""
    build, lines = find(MODULE).GDNAttentionMetadata, given["state_indices"]
    count, tokens = len(case.lengths), case.tokens
    if "num_accepted_tokens" in given:
        lines = lines.view(count, -1)
        return build(
            0, 0, 0, 0, count, tokens, tokens, spec_query_start_loc=given["query_start_loc"],
            spec_state_indices_tensor=lines, spec_sequence_masks=lines[:, 0] > 0,
            num_accepted_tokens=given["num_accepted_tokens"],
        )  # fmt: skip
    lines = lines.contiguous()
    if isinstance(case, UpdateCase | RingCase):
        starts = torch.arange(count + 1, dtype=lines.dtype, device=lines.device)
        return build(
            0, 0, count, count, 0, 0, count, non_spec_query_start_loc=starts, non_spec_state_indices_tensor=lines,
            write_pos_d=given.get("write_positions"), is_flush_d=given.get("flush"),
        )  # fmt: skip
    starts, resumes, decodes = given["query_start_loc"], given["has_initial_state"], case.lengths.count(1)
    prompts = starts[decodes:] - decodes
    conv_plan = find("vllm.v1.attention.backends.utils").compute_causal_conv1d_metadata(
        starts.cpu(), device=lines.device
    )
    plans = dict(zip(("nums_dict", "batch_ptr", "token_chunk_offset_ptr"), conv_plan, strict=True))
    if prefill_backend != "flashinfer":
        index, chunk = find("vllm.third_party.flash_linear_attention.ops.index"), find(MODULE).FLA_CHUNK_SIZE
        plans["chunk_indices"] = index.prepare_chunk_indices(prompts, chunk)
        plans["chunk_offsets"] = index.prepare_chunk_offsets(prompts, chunk)
    return build(
        count - decodes, tokens - decodes, decodes, decodes, 0, 0, tokens, has_initial_state=resumes,
        non_spec_query_start_loc=starts, non_spec_state_indices_tensor=lines, prefill_query_start_loc=prompts,
        prefill_state_indices=lines[decodes:], prefill_has_initial_state=resumes[decodes:], **plans,
    )  # fmt: skip
