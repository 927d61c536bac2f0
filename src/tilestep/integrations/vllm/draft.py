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
        def take_over() -> Any:
            policy = describe.policy("draft", settings)
            policy.require(describe.draft_head(draft_model, target_lm_head))
            # The drafter shares the exact head, in place of any quantised copy that was asked for.
            if stock_share(draft_model, target_lm_head, None, can_share) is None:
                raise Unsupported("the drafter has a head of its own")
            _serve(draft_model.logits_processor, target_lm_head, DraftHead(_real_rows(target_lm_head), policy))
            return target_lm_head

        shared = tally.attempt(_HEADS, take_over, logging.INFO)
        return stock_share(draft_model, target_lm_head, quantization, can_share) if shared is None else shared

    def refresh_quantized_lm_heads(model: Any) -> None:
        stock_refresh(model)
        if ours := getattr(getattr(model, "logits_processor", None), "_tilestep", None):
            ours.refresh(_real_rows(model.lm_head))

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

        logits = tally.attempt(_CALLS, run)
        return stock(processor, lm_head, hidden_states, embedding_bias) if logits is None else logits

    processor._tilestep, processor._apply_head = ours, _apply_head
