"""The `router` part: a layer's second norm and its MoE block are one `norm_moe_block`.

It takes the decoder layers that the `layer` part serves, and whose whole block the `moe` part does.
"""

import logging
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.layers import NormedBlockLayer
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.policy import MAX_PROJECTED_TOKENS, Policy
from tilestep.integrations.common.rehearsal import rehearsal
from tilestep.integrations.common.self_check import Verdicts, noise
from tilestep.integrations.vllm import describe, proving, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.loading import loaded_modules
from tilestep.integrations.vllm.settings import Settings
from tilestep.linear.api import add_rms_norm
from tilestep.moe.normed.api import norm_moe_block
from tilestep.moe.normed.tiles import MAX_TOKENS
from tilestep.moe.warmup import plan_size_classes

_LAYERS, _CALLS = "normed_blocks", "norm_moe_block"
_CHECKED_PREFILL = 2048
_TOLERANCE = 0.02  # Both sides run the same experts' kernels, on inputs that differ in a few roundings at most.


class NormedBlock:
    """Stands for the second half of a `Decoder`."""

    def __init__(self, policy: Policy) -> None:
        self.serves = lru_cache(lambda tokens: policy.refusal(NormedBlockLayer(), tokens) is None)
        self._padding_mask = symbols.PADDING_MASK.get()

    def __call__(self, layer: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor] | None:
        """The block's result and the new residual, or None if the two must run apart."""
        if torch.compiler.is_compiling() or not self.serves(len(x)):
            return None
        return tally.attempt(_CALLS, lambda: self.operator(layer)(x, residual, padding_mask=self._padding_mask(len(x))))

    def operator(self, layer: Any) -> Any:
        """`norm_moe_block` with the layer's tensors as they lie now."""
        runner, norm = layer.mlp.experts, layer.post_attention_layernorm
        return partial(
            norm_moe_block, norm_weight=norm.weight, eps=norm.variance_epsilon, gemma=True,
            **runner._tilestep.operands(runner),
            **runner.routed_experts.quant_method._tilestep.experts.options,
        )  # fmt: skip


def install(settings: Settings, patches: Patches) -> None:
    tally.watch(_LAYERS, _CALLS)


def take_over(worker: Any, settings: Settings) -> None:
    verdicts = Verdicts(settings.self_check)
    for layer in loaded_modules(worker):
        if hasattr(getattr(layer, "mlp", None), "experts"):
            tally.attempt(_LAYERS, partial(_take, worker, settings, layer, verdicts), logging.INFO)


def _take(worker: Any, settings: Settings, layer: Any, verdicts: Verdicts) -> None:
    obstacle = _obstacle(layer)
    policy = describe.policy("router", settings, None if obstacle else worker.device)
    policy.require(NormedBlockLayer(obstacle=obstacle))
    block, like = NormedBlock(policy), layer.post_attention_layernorm.weight[None]
    most = worker.vllm_config.scheduler_config.max_num_batched_tokens
    most = most if layer._tilestep.quantises else min(most, MAX_PROJECTED_TOKENS)  # No larger step comes to us.
    with symbols.SET_CONFIG.get()(worker.vllm_config), torch.inference_mode(), rehearsal():
        operands = block.operator(layer).keywords
        plan_size_classes(block.operator(layer), most, x=like, residual=like, padding_mask=like[:, 0] > 0)
        kind = " ".join(each.format for each in (operands["weights"], operands["shared"]) if each)
        verdicts.require(kind, partial(_objection, layer, block, most))
    layer._tilestep.mlp_with_norm = block


def _obstacle(layer: Any) -> str | None:
    if not symbols.NVIDIA_QWEN3_5_DECODER.is_class_of(layer) or getattr(layer, "_tilestep_is_compiled", False):
        return "the layer is not Qwen3.5's, or torch.compile traces it"
    block = getattr(layer.mlp.experts, "_tilestep", None)
    if not getattr(layer, "_tilestep", None) or block is None or block.limit:
        return "the layer and moe parts do not serve all of its steps"
    if layer.mlp.experts.moe_config.moe_parallel_config.ep_size > 1 or layer.mlp.tp_size > 1:
        return "the layer is split over several ranks"
    return "its shared expert is outside its block" if layer.mlp.replicate_shared_expert else None


def _objection(layer: Any, block: NormedBlock, most: int) -> str | None:
    """Compare it with the norm and the block apart, which have been proved. A near tie may change a token's experts."""
    like, operands = layer.post_attention_layernorm.weight, block.operator(layer).keywords
    # vLLM's norm rounds in other places, and quantising would make several percent of that.
    own_norm = partial(add_rms_norm, **{name: operands[name] for name in ("norm_weight", "eps", "gemma", "backend")})
    for tokens in filter(block.serves, (1, 3, MAX_TOKENS, 4 * MAX_TOKENS, min(most, _CHECKED_PREFILL))):
        errors = []
        for seed in range(5 if tokens == 1 else 2):
            x, residual = noise(2, tokens, len(like), like=like, seed=seed)
            with proving.step_context(is_padding=x.new_zeros(tokens, dtype=torch.bool)):
                ours = block(layer, x, residual)
                normed, total = own_norm(x=x, residual=residual)
                theirs = layer.mlp(normed).float()
            if ours is None or not torch.equal(ours[1], total):
                return "the self-check has found a wrong residual, or could not run"
            errors.append((ours[0] - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30))
        if not (error := torch.cat(errors).nan_to_num(1, 1).median()) <= _TOLERANCE:
            return f"in the self-check, the median token is off by {error:.0%}"
    return None
