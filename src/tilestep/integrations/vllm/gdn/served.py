"""A delta-rule layer that we serve, and its steps as calls of our operator."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported, check_int
from tilestep._runtime.operator import planning
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings, monokernel_refusal, on_request
from tilestep.recurrent.conv.arguments import MAX_WIDTH
from tilestep.recurrent.gated_delta.api import gated_delta_fn, gated_delta_update
from tilestep.recurrent.gated_delta.arguments import CHECKPOINT_ALIGNMENT
from tilestep.recurrent.gated_delta.heads import Heads
from tilestep.recurrent.gated_delta.warmup import Form, plan_forms
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights

STEPS = PREFILL, DECODE, MIXED, SPECULATIVE = ("prefill", "decode", "mixed", "speculative")
# The steps that we take from vLLM without being asked, in a layer that `_is_known_to_gain`.
STEPS_BY_DEFAULT: tuple[str, ...] = STEPS

COUNTED_AS = {step: f"gdn_{step}" for step in STEPS}
CHECKPOINTS = "gdn_checkpoints"  # The steps in which we also stored states for the prefix cache.
_NULL_LINE = 0


class ServedLayer:
    """Raises ValueError or TypeError, with the layer unchanged, if it must stay with vLLM.

    It keeps no pool, since vLLM frees the one that it profiles with.
    """

    def __init__(self, layer: Any, settings: Settings) -> None:
        self._heads = Heads(
            layer.num_k_heads // layer.tp_size, layer.num_v_heads // layer.tp_size, layer.head_k_dim, layer.head_v_dim,
            layer.norm.eps, layer.norm.activation, bool(layer.gqa_interleaved_layout), layer.beta_scale == 2,
        ).checked()  # fmt: skip
        check_int("the conv's width", layer.conv_kernel_size, 1, MAX_WIDTH)
        # vLLM's CPU code stores a state transposed, so there a layer can never hand a step back.
        self._on_cpu = symbols.PLATFORM.get().is_cpu()
        self._backend = settings.backend
        by_default = not self._on_cpu and _is_known_to_gain(self._heads)
        self._steps = STEPS if settings.backend else STEPS_BY_DEFAULT if by_default else ()
        if reason := monokernel_refusal(symbols.CURRENT_CONFIG.get()()) or self._refusal(layer):
            raise Unsupported(reason)
        self._context, self._dim_first = symbols.FORWARD_CONTEXT.get(), symbols.CONV_DIM_FIRST.get()()
        self._whole_ba = layer.disable_tp_for_ba_proj and layer.tp_size > 1
        if self._on_cpu:
            layer.conv1d._cpu_skip_gemm_dispatch = True  # vLLM would otherwise pack the weight.
            if layer.cache_config.enable_prefix_caching:
                layer._checkpoint_alignment = CHECKPOINT_ALIGNMENT

    def _refusal(self, layer: Any) -> str | None:
        if layer.model_config.dtype != torch.bfloat16 or layer.norm.weight.dtype == torch.float16:
            return "the model is not in bf16, and only then does vLLM pass the whole layer to one op"
        if layer.activation not in ("silu", "swish") or layer.beta_scale not in (1, 2):
            return "its conv's activation is not SiLU, or its beta has a scale of its own"
        if layer.norm.bias is not None or layer.norm.group_size is not None or not layer.norm.norm_before_gate:
            return "its norm has a bias or groups, or comes after the gate"
        key, value = layer.head_k_dim, layer.head_v_dim
        if torch.version.hip and layer.num_spec and (key & (key - 1) or value & (value - 1) or value < 64):
            return "on ROCm with speculation, vLLM would then warm up a kernel that does not take these heads"
        if symbols.BATCH_INVARIANT.get():
            return "VLLM_BATCH_INVARIANT is set, and our delta rule rounds differently in other batches"
        if layer.use_replayssm:
            return "ReplaySSM keeps states of its own"
        return None if self._steps else on_request("layer", self._on_cpu)

    def warm_up(self, layer: Any) -> None:
        """The weights are loaded by now, and the pools' strides are known."""
        tensors = layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, layer.norm.weight, layer.conv1d.bias
        self._weights = GatedDeltaWeights._unchecked(*tensors, self._heads)
        forms = {PREFILL: [Form(False, True)], DECODE: [Form(True, False)], MIXED: [Form(False, True)], SPECULATIVE: []}
        if layer.num_spec:
            forms[SPECULATIVE].append(Form(True, True, True))
            forms[MIXED] += [Form(False, True, rows=torch.int64), Form(True, True, True, rows=torch.int64)]
        wanted = [form for step in self._steps for form in forms[step]]
        try:
            plan_forms(wanted, self._weights, *self._pools(layer), torch.bfloat16, self._backend, static_weights=True)
        except Unsupported:
            if self._on_cpu:  # On a GPU, each step meets the same refusal, and hands itself back with it.
                raise

    def metadata(self, layer: Any) -> Any:
        """None in the profiling run."""
        by_layer = self._context().attn_metadata
        return by_layer.get(layer.prefix) if isinstance(by_layer, dict) else None

    def run(self, layer: Any, qkvz: Tensor, ba: Tensor, out: Tensor) -> bool:
        """False if vLLM must run this step. Its profiling run also reserves the memory that a hand-back needs."""
        if (batch := self.metadata(layer)) is None:
            out.zero_()
            return self._on_cpu
        step = _kind_of(batch)
        if step not in self._steps:
            tally.hand_back(COUNTED_AS[step], on_request(f"{step} step", self._on_cpu), logging.INFO)
            return False

        def ours() -> bool:
            own_ba = torch.cat(layer.split_ba(ba), 1) if self._whole_ba else ba
            calls = list(self._calls(batch, (qkvz, own_ba, *self._pools(layer)), out.flatten(1)))
            for call in calls[1:]:  # Once the first call has written, it is too late to refuse.
                planning()(call)()
            for call in calls:
                call()
            if batch.checkpoint is not None:
                tally.serve(CHECKPOINTS)
            return True

        if not self._on_cpu:
            return bool(tally.attempt(COUNTED_AS[step], ours))
        tally.serve(COUNTED_AS[step])
        return ours()

    def _pools(self, layer: Any) -> tuple[Tensor, Tensor]:
        conv_states, states = layer.kv_cache
        return conv_states if self._dim_first else conv_states.transpose(1, 2), states

    def _calls(self, batch: Any, tensors: tuple[Tensor, ...], out: Tensor) -> Iterator[Callable[[], object]]:
        """vLLM counts plain decodes as prefills when a step also has speculative ones."""
        (qkvz, ba, *pools), both = tensors, batch.num_prefills and batch.num_spec_decodes
        common: Any = {"weights": self._weights, "conv_states": pools[0], "states": pools[1]}
        common.update(null_block_id=_NULL_LINE, backend=self._backend)
        if count := batch.num_spec_decodes:
            lines = batch.spec_state_indices_tensor[:count]
            yield partial(
                gated_delta_update, qkvz=qkvz, ba=ba, state_indices=lines, out=out, **common,
                query_start_loc=batch.spec_query_start_loc[: count + 1], max_query_len=lines.shape[1],
                num_accepted_tokens=batch.num_accepted_tokens[:count],
                token_indices=batch.spec_token_indx if both else None,
            )  # fmt: skip
        lines = batch.non_spec_state_indices_tensor
        if batch.num_prefills:
            starts, saved = batch.non_spec_query_start_loc, batch.checkpoint
            yield partial(
                gated_delta_fn, qkvz=qkvz, ba=ba, query_start_loc=starts, out=out, **common,
                state_indices=lines[: len(starts) - 1], has_initial_state=batch.has_initial_state,
                checkpoint_offsets=saved and saved.checkpoint_offsets, checkpoint_indices=saved and saved.state_indices,
                token_indices=batch.non_spec_token_indx if both else None, static_weights=True,
            )  # fmt: skip
        elif batch.num_decodes:
            if (count := min(len(lines), batch.num_actual_tokens)) < max(len(lines), len(qkvz)):
                qkvz, ba, out, lines = qkvz[:count], ba[:count], out[:count], lines[:count]
            yield partial(gated_delta_update, qkvz=qkvz, ba=ba, state_indices=lines, out=out, **common)


def _is_known_to_gain(heads: Heads) -> bool:
    """With fewer heads a long prompt leaves cores idle, and with larger groups one request does."""
    return heads.num_v_heads >= 32 and heads.group <= 4


def _kind_of(batch: Any) -> str:
    if batch.num_prefills:
        return MIXED if batch.num_decodes or batch.num_spec_decodes else PREFILL
    return SPECULATIVE if batch.num_spec_decodes else DECODE
