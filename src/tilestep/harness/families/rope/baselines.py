"""Baselines for `qk_norm_rope`."""

from collections.abc import Callable
from copy import deepcopy

from torch import Tensor

from tilestep.harness.baselines import PLAIN, Baseline, Comparison, peer
from tilestep.harness.cases import Arguments
from tilestep.harness.families.rope.cases import RopeCase
from tilestep.harness.measure.timing import rotation_count
from tilestep.integrations.common.patches import find
from tilestep.kv.rope.api import qk_norm_rope

_VLLM_ROPE = "vllm.model_executor.layers.fused_qk_norm_rope"


def compare(case: RopeCase, arguments: Arguments) -> Comparison:
    """The limit copies qkv, since each of its values is read once and written once."""
    qkv = arguments["qkv"]
    count = min(rotation_count(qkv.device, 2 * qkv.nbytes), 64)
    rotation = [arguments, *(deepcopy(arguments) for _ in range(count - 1))]
    baselines = [
        Baseline(PLAIN, lambda given: lambda: qk_norm_rope(**{**given, "backend": "torch"})[0], graphable=False)
    ]
    if qkv.is_cuda and peer(_VLLM_ROPE):
        baselines.append(Baseline("vLLM", _vllms_two_launches))
    return Comparison(rotation, [[given["qkv"].clone for given in rotation]], baselines)


def _vllms_two_launches(given: Arguments) -> Callable[[], Tensor]:
    """What Qwen3.5's attention layer runs before FlashAttention."""
    rotate, store = find(f"{_VLLM_ROPE}:fused_qk_rmsnorm_rope_gate"), find("vllm._custom_ops:reshape_and_cache_flash")
    qkv, size, heads = given["qkv"], len(given["q_weight"]), given["kv_cache"].shape[1]
    queries, keys, values = qkv.split([qkv.shape[1] - 2 * heads * size, heads * size, heads * size], 1)
    caches, one = given["kv_cache"].transpose(1, 2).split(size, 3), qkv.new_ones(1).float()

    def call() -> Tensor:
        q, k, _ = rotate(
            queries, keys, given["q_weight"], given["k_weight"], given["cos_sin"], given["positions"], given["eps"],
            queries.shape[1] // (2 * size), heads, size, given["cos_sin"].shape[1],
            mrope_section=given["mrope_section"], norm_beta=float(given["gemma"]),
        )  # fmt: skip
        store(k.view(-1, heads, size), values.view(-1, heads, size), *caches, given["slots"], "auto", one, one)
        return q

    return call
