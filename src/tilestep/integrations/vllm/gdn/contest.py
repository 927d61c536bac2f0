"""A delta-rule layer beside vLLM's own core. Each side has a twin with small pools of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilestep._core.intmath import ceil_div
from tilestep.integrations.common.contest import Contest, Pair, Side, Size
from tilestep.integrations.common.self_check import noise
from tilestep.integrations.vllm import conv, describe, proving, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.gdn.mixer import LAYERS, VllmMixer, run_vllms_core
from tilestep.integrations.vllm.linears import release
from tilestep.integrations.vllm.twins import twin_of


class MixerContest(Contest):
    name = "the delta rule"
    tolerance = 0.05  # vLLM rounds to bf16 between its kernels, and the norm magnifies that in a head that is near 0.

    def __init__(self, layer: Any) -> None:
        self._layer, self._on_cpu = layer, describe.platform() == "cpu"
        self._mixer: VllmMixer = layer._tilestep
        heads, state = self._mixer.heads, str(layer.get_state_dtype()[1]).removeprefix("torch.")
        self.kind = (
            f"{heads.num_k_heads} key heads of {heads.head_k_dim}, {heads.num_v_heads} value heads of "
            f"{heads.head_v_dim}, {state} states, {layer.num_spec} drafts"
        ) + (", interleaved" * heads.interleaved + ", with a ring" * layer.use_replayssm)

    def pair(self, size: Size, seed: int) -> Pair:
        layer, heads = self._layer, self._mixer.heads
        width = 1 + layer.num_spec
        requests = 1 if size.is_prefill else ceil_div(size.tokens, width)
        tokens, like = size.tokens if size.is_prefill else requests * width, layer.conv1d.weight
        channels = 2 * (heads.num_k_heads * heads.head_k_dim + heads.num_v_heads * heads.head_v_dim)
        # The conv's results must be of a usual size, or they would show only which epsilon each side gives its norms.
        gain = like.float().norm(dim=-1).median().clamp(1e-4, 1).reciprocal().item()
        qkvz = gain * noise(tokens, channels, like=like, seed=seed)
        ba = noise(tokens, layer.in_proj_ba.output_size_per_partition, like=like, seed=seed)
        # Line 0 is the null one.
        lines = torch.arange(1, 1 + requests * width, dtype=torch.int32, device=like.device).view(requests, width)

        def side(twin: Any, core: Callable[[Any, Tensor, Tensor, Tensor], object]) -> Side:
            batch = _prefill(layer, lines, tokens) if size.is_prefill else _decode(layer, lines)

            def run() -> list[Tensor]:
                out = qkvz.new_empty(tokens, heads.num_v_heads, heads.head_v_dim)
                with proving.step_context({layer.prefix: twin}, {layer.prefix: batch}):
                    core(twin, qkvz.clone(), ba, out)
                return [out]

            return run

        ours, theirs = self._twin(1 + lines.numel()), self._twin(1 + lines.numel())
        self._mixer.warm_up(ours)
        if self._on_cpu:
            theirs.conv1d = twin_of(layer.conv1d, own_weights=True)
            release(theirs.conv1d)
        # Only vLLM's runner moves the cursors of a ring with drafts.
        passes = 1 if layer.use_replayssm and layer.num_spec and not size.is_prefill else 3
        return Pair(
            side(ours, type(layer)._forward_core_fused_norm_packed),
            side(theirs, _run_vllms_cpu_core if self._on_cpu else run_vllms_core),
            passes,
        )

    def _twin(self, lines: int) -> Any:
        twin, like = twin_of(self._layer), self._layer.conv1d.weight
        pools = zip(twin.get_state_shape(), twin.get_state_dtype(), strict=True)
        twin.kv_cache = tuple(like.new_zeros(lines, *shape, dtype=dtype) for shape, dtype in pools)
        if "_replayssm_ring_start" in vars(twin):  # vLLM 0.35 keeps it outside the page.
            twin._replayssm_ring_start = like.new_zeros(lines, dtype=torch.int32)
        return twin

    def hand_back(self, reason: str) -> None:
        layer = self._layer
        layer.__class__ = symbols.GDN_LAYER.get()
        vars(layer).update(self._mixer.stock_fields, _tilestep_has_left=True)
        del layer._tilestep
        release(layer.conv1d)
        tally.take_back(LAYERS, reason)


def _run_vllms_cpu_core(layer: Any, qkvz: Tensor, ba: Tensor, out: Tensor) -> None:
    if layer.gqa_interleaved_layout:
        *qkv, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
    else:
        (*qkv, z), (b, a) = qkvz.tensor_split([len(layer.conv1d.weight)], 1), layer.split_ba(ba)
    symbols.CPU_GDN_CORE.get()(torch.cat([part.flatten(1) for part in qkv], 1), b, a, out.zero_(), layer.prefix)
    out.copy_(layer.norm(out, z.reshape(out.shape)))


def _prefill(layer: Any, lines: Tensor, tokens: int) -> Any:
    """vLLM's metadata for a prompt that goes on from its state."""
    starts, line, resumes = lines.new_tensor([0, tokens]), lines[:, 0].contiguous(), lines[:, 0] > 0
    plans = conv.launch_plan(starts)
    if lines.is_cuda and layer.gdn_prefill_backend != "flashinfer":
        builder = object.__new__(symbols.GDN_BUILDER.get())
        builder.gdn_prefill_backend = layer.gdn_prefill_backend
        chunks = builder._build_chunk_metadata(starts, starts.cpu(), starts.device)
        plans["chunk_indices"], plans["chunk_offsets"] = chunks
    return _metadata(
        tokens, num_prefills=1, num_prefill_tokens=tokens, has_initial_state=resumes, prefill_has_initial_state=resumes,
        non_spec_query_start_loc=starts, prefill_query_start_loc=starts, non_spec_state_indices_tensor=line,
        prefill_state_indices=line, **plans,
    )  # fmt: skip


def _decode(layer: Any, lines: Tensor) -> Any:
    """vLLM's metadata for a token of each request, with its drafts if the engine has any."""
    (requests, width), tokens = lines.shape, lines.numel()
    starts = torch.arange(0, tokens + 1, width, dtype=lines.dtype, device=lines.device)
    if layer.num_spec:
        return _metadata(
            tokens, num_spec_decodes=requests, num_spec_decode_tokens=tokens, spec_query_start_loc=starts,
            spec_state_indices_tensor=lines, spec_sequence_masks=lines[:, 0] > 0,
            num_accepted_tokens=lines.new_full((requests,), 1 if layer.use_replayssm else 2),
        )  # fmt: skip
    return _metadata(
        tokens, num_decodes=requests, num_decode_tokens=tokens, non_spec_query_start_loc=starts,
        non_spec_state_indices_tensor=lines.flatten(), write_pos_d=lines.new_zeros(requests),
        is_flush_d=lines.new_zeros(requests, dtype=torch.int8),
    )  # fmt: skip


def _metadata(tokens: int, **fields: Any) -> Any:
    counts = (f"num_{kind}{what}" for kind in ("prefill", "decode", "spec_decode") for what in ("s", "_tokens"))
    return symbols.GDN_METADATA.get()(**{**dict.fromkeys(counts, 0), **fields}, num_actual_tokens=tokens)
