"""The `rope` part: one `qk_norm_rope` stands for a gated attention layer's norms, rotation and cache write.

The layer then has no keys or values to give its attention, which reads them from the cache as it always does.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.layers import RopeLayer
from tilestep.integrations.common.patches import Patches, same_name_subclass
from tilestep.integrations.common.self_check import Verdicts, noise
from tilestep.integrations.vllm import describe, symbols
from tilestep.integrations.vllm.attention import offer_attention_layers, without_plain_cache
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings
from tilestep.kv.rope.api import qk_norm_rope

_LAYERS, _CALLS = "rope_layers", "qk_norm_rope"
_CHECKED_BLOCK, _CHECKED_TOKENS = 16, (3, 300)  # A step for each of our two kernels.


def install(settings: Settings, patches: Patches) -> None:
    tally.watch(_LAYERS, _CALLS)


def take_over(worker: Any, settings: Settings) -> None:
    offer_attention_layers(worker, settings, _LAYERS, serve)


def serve(layer: Any, engine: Any, settings: Settings, verdicts: Verdicts) -> None:
    obstacle = _obstacle(layer, engine)
    policy = describe.policy("rope", settings, None if obstacle else layer.q_norm.weight.device)
    policy.require(RopeLayer(obstacle=obstacle))
    for tokens in _CHECKED_TOKENS:
        kind = (
            tokens,
            type(layer.rotary_emb).__name__,
            layer.attn.num_heads,
            layer.attn.num_kv_heads,
            layer.attn.head_size,
        )
        verdicts.require(kind, partial(_objection, layer, policy.backend, tokens))
    layer.__class__ = _subclass(layer.__class__, policy.backend)


def _obstacle(layer: Any, engine: Any) -> str | None:
    # Only the model that torch.compile does not trace has the second of these.
    if not (layer.use_fused_qk_norm_rope_gate and layer.use_fused_output_gate):
        return "the layer is not Qwen3.5's, or has a rotation of its own"
    return without_plain_cache(layer.attn, engine)


def _run(layer: Any, backend: str | None, qkv: Tensor, positions: Tensor, kv_cache: Tensor, slots: Tensor) -> Any:
    sections = getattr(layer.rotary_emb, "mrope_section", None)
    if positions.dim() == 2 and not sections:
        positions = positions[0]
    return qk_norm_rope(
        qkv, layer.q_norm.weight, layer.k_norm.weight, layer.rotary_emb.cos_sin_cache, positions, kv_cache, slots,
        eps=layer.q_norm.variance_epsilon, gemma=True, mrope_section=sections or None, backend=backend,
    )  # fmt: skip


@cache
def _subclass(stock: Any, backend: str | None) -> type:
    context = symbols.FORWARD_CONTEXT.get()

    def _project_qkv_gate(self: Any, qkv: Tensor, positions: Tensor) -> Any:
        """The profiling run has no cache, and no slots."""
        slots = None if torch.compiler.is_compiling() else context().slot_mapping.get(self.attn.layer_name)
        if slots is not None and self.attn.kv_cache.numel():
            call = partial(_run, self, backend, qkv, positions, self.attn.kv_cache, slots)
            if results := tally.attempt(_CALLS, call):
                return results[0], None, None, results[1]
        return stock._project_qkv_gate(self, qkv, positions)

    return same_name_subclass(stock, {"_project_qkv_gate": _project_qkv_gate})


@torch.inference_mode()
def _objection(layer: Any, backend: str | None, tokens: int) -> str | None:
    """There is none if we give vLLM's queries and gates, and leave a made-up cache as it does."""
    attention, table = layer.attn, layer.rotary_emb.cos_sin_cache
    heads, size, like = attention.num_kv_heads, attention.head_size, layer.q_norm.weight
    qkv = noise(tokens, 2 * (attention.num_heads + heads) * size, like=like)
    steps = torch.arange(3 * tokens, device=qkv.device).view(3, tokens)
    positions, slots = steps * 7 % len(table), (tokens - steps[0]).where(steps[0] != 1, -1)
    if not getattr(layer.rotary_emb, "mrope_section", None):
        positions = positions[0]
    own_cache, their_cache = (
        qkv.new_zeros(tokens // _CHECKED_BLOCK + 1, _CHECKED_BLOCK, heads, 2 * size).transpose(1, 2) for _ in range(2)
    )
    ours = *_run(layer, backend, qkv, positions, own_cache, slots), own_cache
    q, k, v, gate = layer._project_qkv_gate(qkv, positions)
    attention.impl.do_kv_cache_update(attention, k.view(-1, heads, size), v.view(-1, heads, size), their_cache, slots)
    for name, got, want in zip(("queries", "gates", "cached heads"), ours, (q, gate, their_cache), strict=True):
        got, want = (each.reshape(-1, size).float() for each in (got, want))
        if not ((got - want).abs() <= 2 * torch.finfo(like.dtype).eps * want.abs().amax(1, keepdim=True)).all():
            return f"in the self-check, our {name} differ from vLLM's"
    return None
