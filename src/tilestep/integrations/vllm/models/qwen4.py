"""Qwen4. Hyper-connections take the place of its adds and norms, so we serve only the projections of its mixers."""

from typing import Any

from tilestep.integrations.vllm import reasons, symbols
from tilestep.integrations.vllm.models.family import Family


def _obstacle(layer: Any) -> str | None:
    """Its names are checked only now, so that a worker with another model need not import them."""
    if mismatch := symbols.TABLE.mismatches({symbols.QWEN4}, set(), late=True):
        return mismatch[symbols.QWEN4]
    return reasons.TOKENS_SHARED_OUT if layer.use_hc_sequence_parallel else None


QWEN4 = Family(decoders={symbols.QWEN4_DECODER: False}, spec=None, obstacle=_obstacle, has_experts=lambda layer: True)
