"""The `attention` part: in a decode or verify step, `decode_attention` stands for FlashAttention."""

import logging
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor

from tilestep._runtime.operator import planning
from tilestep.integrations.common.layers import AttentionLayer
from tilestep.integrations.common.patches import Patches, same_name_subclass
from tilestep.integrations.common.policy import Policy
from tilestep.integrations.common.self_check import Verdicts, noise
from tilestep.integrations.vllm import describe, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.loading import loaded_modules
from tilestep.integrations.vllm.settings import Settings
from tilestep.kv.attention.api import decode_attention

_LAYERS, _CALLS = "attention_layers", "decode_attention"
_CHECKED_BLOCK, _CHECKED_LENGTHS = 272, (300, 9, 500)
_TOLERANCE = 4  # In units of the last place of a head's largest value. Each side rounds its weights and its result.


class _Served:
    """What one layer's implementation needs of ours."""

    def __init__(self, layer: AttentionLayer, policy: Policy, compilation: Any) -> None:
        self._layer, self._policy, self._compilation = layer, policy, compilation
        self._warm_for: tuple[int, ...] | None = None

    def serves(self, kv_cache: Tensor, step: Any) -> bool:
        """A full graph for mixed batches is replayed with longer queries than it was captured with."""
        if step is None or step.max_query_len > self._layer.step_tokens or step.causal is not True:
            return False
        if step.mm_prefix_query_range_tensor is not None or step.rswa_prefix_lens is not None:
            return False
        is_mixed = self._compilation.cudagraph_mode.mixed_mode() is symbols.FULL_GRAPH.get()
        return not is_mixed and self._policy.attends(
            self._layer, len(step.seq_lens), step.max_query_len == 1, kv_cache.shape[2]
        )

    def run(self, scale: float, query: Tensor, kv_cache: Tensor, step: Any, output: Tensor) -> Tensor:
        call = self._call(scale, query, kv_cache, step, output)
        if self._warm_for != kv_cache.stride():  # The cache's layout is known only now.
            with planning():
                call(1), call(self._layer.step_tokens)
            self._warm_for = kv_cache.stride()
        call(1 if step.max_query_len == 1 else self._layer.step_tokens)
        return output

    def _call(self, scale: float, query: Tensor, kv_cache: Tensor, step: Any, output: Tensor) -> Any:
        """`decode_attention` with all but its `max_query_len`."""
        sequences = len(step.seq_lens)
        q, out = (rows[: step.num_actual_tokens].flatten(1) for rows in (query, output))
        batch = step.block_table[:sequences], step.seq_lens, step.query_start_loc[: sequences + 1]
        return partial(decode_attention, q, kv_cache, *batch, scale=scale, out=out, backend=self._policy.backend)

    @torch.inference_mode()
    def objection(self, attention: Any, like: Tensor) -> str | None:
        """There is none if we give FlashAttention's result for a made-up step."""
        new, count, size = self._layer.step_tokens, len(_CHECKED_LENGTHS), attention.head_size
        query = 3 * noise(count * new, attention.num_heads, size, like=like)
        kv_cache = noise(2 * count, _CHECKED_BLOCK, attention.num_kv_heads, 2 * size, like=like, seed=1).transpose(1, 2)
        numbers = torch.arange(2 * count, dtype=torch.int32, device=like.device)
        step = symbols.FLASH_METADATA.get()(
            num_actual_tokens=len(query), max_query_len=new, query_start_loc=numbers[: count + 1] * new,
            max_seq_len=2 * _CHECKED_BLOCK, seq_lens=numbers.new_tensor(_CHECKED_LENGTHS) + new,
            block_table=numbers.flip(0).view(count, 2), slot_mapping=None,
        )  # fmt: skip
        got, want = torch.empty_like(query), torch.empty_like(query)
        self._call(attention.impl.scale, query, kv_cache, step, got)(new)
        attention.impl.forward(attention, query, None, None, kv_cache, step, want)
        allowed = _TOLERANCE * torch.finfo(like.dtype).eps * want.float().abs().amax(2, keepdim=True)
        is_right = ((got.float() - want.float()).abs() <= allowed).all()
        return None if is_right else "in the self-check, our attention differs from vLLM's"


def install(settings: Settings, patches: Patches) -> None:
    tally.watch(_LAYERS, _CALLS)


def take_over(worker: Any, settings: Settings) -> None:
    offer_attention_layers(worker, settings, _LAYERS, serve)


def offer_attention_layers(worker: Any, settings: Settings, entry: str, take: Callable[..., None]) -> None:
    """Call a part's `serve` for each of Qwen's attention layers, and count the outcomes under `entry`."""
    verdicts = Verdicts(settings.self_check)
    for module in loaded_modules(worker):
        if symbols.QWEN_ATTENTION.is_class_of(module):
            tally.attempt(entry, partial(take, module, worker.vllm_config, settings, verdicts), logging.INFO)


def serve(layer: Any, engine: Any, settings: Settings, verdicts: Verdicts) -> None:
    attention, like = layer.attn, layer.q_norm.weight
    described = AttentionLayer(
        obstacle=without_plain_cache(attention, engine) or _obstacle(attention.impl, engine),
        head_size=attention.head_size,
        kv_heads=attention.num_kv_heads,
        group=attention.num_heads // attention.num_kv_heads,
        step_tokens=engine.uniform_decode_query_len,
    )
    policy = describe.policy("attention", settings, None if described.obstacle else like.device)
    policy.require(described)
    served = _Served(described, policy, engine.compilation_config)
    verdicts.require(described, partial(served.objection, attention, like))
    attention.impl._tilestep, attention.impl.__class__ = served, _subclass(attention.impl.__class__)


def without_plain_cache(attention: Any, engine: Any) -> str | None:
    """Why our kernels can neither read nor write this attention's cache."""
    ranks = engine.parallel_config
    if type(attention.impl).__name__ != symbols.FLASH_ATTENTION:
        return f"its attention is a {type(attention.impl).__name__}, whose cache we do not know"
    if attention.kv_cache_dtype != "auto" or attention.kv_sharing_target_layer_name or attention.attn_type != "decoder":
        return "its cache is quantised, shared or absent"
    if ranks.decode_context_parallel_size > 1 or ranks.prefill_context_parallel_size > 1:
        return "with context parallelism, the attention takes the keys themselves"
    return None


def _obstacle(impl: Any, engine: Any) -> str | None:
    if impl.alibi_slopes is not None or impl.sinks is not None or impl.logits_soft_cap or max(impl.sliding_window) >= 0:
        return "its attention has a window, a cap, slopes or sinks"
    if engine.speculative_config is not None and engine.speculative_config.enable_adaptive_verification:
        return "the number of drafts is chosen for each request"
    return None


@cache
def _subclass(stock: Any) -> type:
    @wraps(stock.forward)
    def forward(
        self: Any, layer: Any, query: Tensor, key: Any, value: Any, kv_cache: Tensor, attn_metadata: Any,
        output: Tensor, **scales: Any,
    ) -> Any:  # fmt: skip
        if self._tilestep.serves(kv_cache, attn_metadata) and all(scale is None for scale in scales.values()):
            run = partial(self._tilestep.run, self.scale, query, kv_cache, attn_metadata, output)
            if tally.attempt(_CALLS, run) is not None:
                return output
        return stock.forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **scales)

    return same_name_subclass(stock, {"forward": forward})
