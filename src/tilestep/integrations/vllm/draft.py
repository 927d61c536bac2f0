"""The `draft` part: an MTP drafter picks its tokens through a `ShortlistHead`. The target model's head is untouched."""

import logging
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.draft_head import DraftHead
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.vllm import describe, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings

_HEADS, _CALLS = "draft_heads", "shortlist_logits"


def install(settings: Settings, patches: Patches) -> None:
    stock_share, stock_refresh = symbols.SHARE_HEAD.get(), symbols.REFRESH_HEADS.get()

    def share_target_lm_head(draft_model: Any, target_lm_head: Any, quantization: Any, can_share: bool = True) -> Any:
        # This is the exact head or its quantised copy, and it takes the batches that are too large for us.
        shared = stock_share(draft_model, target_lm_head, quantization, can_share)

        def take_over() -> DraftHead:
            layer = describe.draft_head(draft_model, target_lm_head, quantization)
            policy = describe.policy("draft", settings, None if layer.obstacle else target_lm_head.weight.device)
            policy.require(layer)
            if shared is None:
                raise Unsupported("the drafter has a head of its own")
            return DraftHead(_real_rows(target_lm_head), layer, policy)

        if ours := tally.attempt(_HEADS, take_over, logging.INFO):
            _serve(draft_model.logits_processor, shared, ours)
            draft_model.logits_processor._tilestep_refresh = lambda: ours.refresh(_real_rows(target_lm_head))
        return shared

    def refresh_quantized_lm_heads(model: Any) -> None:
        stock_refresh(model)
        if refresh := getattr(getattr(model, "logits_processor", None), "_tilestep_refresh", None):
            refresh()

    tally.watch(_HEADS, _CALLS)
    patches.rebind(stock_share, share_target_lm_head)
    patches.rebind(stock_refresh, refresh_quantized_lm_heads)


def _real_rows(head: Any) -> Tensor:
    """The rows that pad the vocabulary are zeros, and would win where every real logit is negative."""
    return head.weight[: head.org_vocab_size]


def _serve(processor: Any, head: Any, ours: DraftHead) -> None:
    stock = type(processor)._apply_head

    def _apply_head(lm_head: Any, hidden_states: Tensor, embedding_bias: Tensor | None) -> Tensor:
        def run() -> Tensor:
            if lm_head is not head or embedding_bias is not None:
                raise Unsupported("the drafter has passed another head, or a bias")
            return ours.run(hidden_states)

        logits = tally.attempt(_CALLS, run) if ours.serves(len(hidden_states)) else None
        return stock(processor, lm_head, hidden_states, embedding_bias) if logits is None else logits

    processor._apply_head = _apply_head
