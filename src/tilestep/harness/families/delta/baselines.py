"""Baselines for the gated delta rule."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.harness.baselines import PLAIN, Baseline, Comparison, peer
from tilestep.harness.cases import Arguments
from tilestep.harness.families.delta import vllm_layer
from tilestep.harness.families.delta.cases import DeltaCase, UpdateCase
from tilestep.harness.families.delta.ring_cases import RING_POOLS, RingCase
from tilestep.harness.measure.timing import rotation_count
from tilestep.integrations.common.patches import find
from tilestep.recurrent.gated_delta.torch_backend import split_projections

_TRANSFORMERS = "transformers.models.qwen3_5.modeling_qwen3_5"
_FLA_CONV, _FLA_NORM, _FLA_RULE = "fla.modules.causal_conv1d", "fla.modules.fused_norm_gate", "fla.ops.gated_delta_rule"
_OWN_COPY = ("qkvz", "ba", "conv_states", "states")
# transformers' rules take these as fla's do.
_RULE_OPTIONS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def compare(case: DeltaCase, arguments: Arguments) -> Comparison:
    """List a case's baselines. Its limit copies as many bytes as the projections, the result and the states have."""
    if isinstance(case, RingCase):
        return _compare_ring(case, arguments)
    qkvz, states, count = arguments["qkvz"], arguments["states"], len(case.lengths)
    speculative = "num_accepted_tokens" in arguments
    reads, stores = count - len(case.fresh), case.tokens if speculative else count
    moved = qkvz.nbytes + arguments["ba"].nbytes + len(qkvz) * states[0, :, :, 0].numel() * qkvz.itemsize
    moved += (reads + stores) * states[0].nbytes + (reads + count) * arguments["conv_states"][0].nbytes
    copies = rotation_count(qkvz.device, moved // 2)
    rotation = [{**arguments, **{name: arguments[name].clone() for name in _OWN_COPY}} for _ in range(copies)]
    sources = torch.randint(0, 256, (copies, moved // 2), dtype=torch.uint8, device=qkvz.device)
    baselines = []
    if not speculative and peer(_TRANSFORMERS):
        baselines.append(Baseline(PLAIN, partial(_transformers, case), graphable=False))
    if qkvz.is_cuda and peer(vllm_layer.MODULE):
        baselines.append(Baseline("vLLM", partial(vllm_layer.bind, case)))
    if qkvz.is_cuda and not speculative and all(map(peer, (_FLA_CONV, _FLA_NORM, _FLA_RULE))):
        baselines.append(Baseline("fla", partial(_fla, case)))
    return Comparison(rotation, [[source.clone for source in sources]], baselines)


def _compare_ring(case: RingCase, arguments: Arguments) -> Comparison:
    """The limit moves each state once, or twice if it is folded, and the rows of the ring that are read or written."""
    qkvz, states, count = arguments["qkvz"], arguments["states"], len(case.lengths)
    row = sum(arguments[name][0, :, 0].nbytes for name in RING_POOLS)
    moved = qkvz.nbytes + arguments["ba"].nbytes + len(qkvz) * states[0, :, :, 0].numel() * qkvz.itemsize
    moved += (count + len(case.folded)) * states[0].nbytes + 2 * count * arguments["conv_states"][0].nbytes
    moved += (sum(case.held) + case.tokens) * row
    copies, own = rotation_count(qkvz.device, moved), (*_OWN_COPY, *RING_POOLS)
    rotation = [{**arguments, **{name: arguments[name].clone() for name in own}} for _ in range(copies)]
    sources = torch.randint(0, 256, (2 * copies, moved // 2), dtype=torch.uint8, device=qkvz.device)
    baselines = [Baseline("vLLM", partial(vllm_layer.bind, case))] if qkvz.is_cuda and peer(vllm_layer.MODULE) else []
    return Comparison(rotation, [[source.clone for source in sources]], baselines)


def _in_batch_order(case: DeltaCase, given: Arguments) -> tuple[Tensor, Tensor]:
    """Each sequence's conv history, and its state as [Hv, K, V]. These peers have no pools, so both are ready."""
    history, state = (given[name][given["state_indices"]] for name in ("conv_states", "states"))
    history[list(case.fresh)] = state[list(case.fresh)] = 0
    return history.contiguous(), state.mT.contiguous()


def _projections(given: Arguments) -> tuple[Tensor, ...]:
    """q|k|v, z, b and a in plain order."""
    return split_projections(given["weights"]._heads, given["qkvz"], given["ba"])


def _rule_inputs(case: DeltaCase, weights: Any, mixed: Tensor, b: Tensor, a: Tensor) -> tuple[Tensor, ...]:
    """q, k, v, the log decay and beta, from [batch, tokens, columns]."""
    k_heads, v_heads, key, value = case.heads
    q, k, v = mixed.split([k_heads * key, k_heads * key, v_heads * value], 2)
    log_decay = -weights.A_log.exp() * F.softplus(a.float() + weights.dt_bias)
    return q.unflatten(2, (-1, key)), k.unflatten(2, (-1, key)), v.unflatten(2, (-1, value)), log_decay, b.sigmoid()


def _transformers(case: DeltaCase, given: Arguments) -> Callable[[], Tensor]:
    """Bind transformers' PyTorch fallback. Sequences of one length go as one batch, and the conv is in fp32."""
    module, weights, group = find(_TRANSFORMERS), given["weights"], case.heads[1] // case.heads[0]
    step, chunked = (
        inspect.unwrap(getattr(module, f"torch_{name}_gated_delta_rule")) for name in ("recurrent", "chunk")
    )
    history, state = _in_batch_order(case, given)
    edges = [i for i in range(len(case.lengths)) if not i or case.lengths[i] != case.lengths[i - 1]]
    batches = [(slice(a, b), case.lengths[a]) for a, b in pairwise([*edges, len(case.lengths)])]
    rows = [(batch.stop - batch.start) * length for batch, length in batches]

    def one_batch(batch: slice, length: int, *projections: Tensor) -> Tensor:
        x, z, b, a = (each.unflatten(0, (-1, length)) for each in projections)
        window = torch.cat([history[batch], x.mT], 2).float()
        mixed = F.silu(F.conv1d(window, weights.conv_weight[:, None].float(), groups=x.shape[2])).mT.to(x.dtype)
        q, k, v, g, beta = _rule_inputs(case, weights, mixed, b, a)
        q, k = (each.repeat_interleave(group, 2) for each in (q, k))
        o, _ = (step if length == 1 else chunked)(q, k, v, g=g, beta=beta, initial_state=state[batch], **_RULE_OPTIONS)
        y = F.rms_norm(o, o.shape[-1:], weights.norm_weight, weights.eps)
        return (y.flatten(2) * F.silu(z)).flatten(0, 1)

    def call() -> Tensor:
        pieces = zip(*(each.split(rows) for each in _projections(given)), strict=True)
        return torch.cat([one_batch(*batch, *piece) for batch, piece in zip(batches, pieces, strict=True)])

    return call


@lru_cache(maxsize=1)
def _sequence_starts(starts: Tensor) -> dict[str, Tensor]:
    """Return starts that all of a case's calls share. fla caches plans for few tensors, and cannot plan in a graph."""
    return {"cu_seqlens": starts.long(), "cu_seqlens_cpu": starts.long().cpu()}


def _fla(case: DeltaCase, given: Arguments) -> Callable[[], Tensor]:
    """Bind fla's conv, delta rule and gated norm, as its own layer calls them."""
    weights, conv, rules = given["weights"], find(_FLA_CONV), find(_FLA_RULE)
    history, state = _in_batch_order(case, given)
    history, options = F.pad(history, (1, 0)), {"weight": weights.conv_weight, "activation": "silu"}
    packed = {} if isinstance(case, UpdateCase) else _sequence_starts(given["query_start_loc"])
    rule = rules.chunk_gated_delta_rule if packed else rules.fused_recurrent_gated_delta_rule

    def call() -> Tensor:
        x, z, b, a = (each.unsqueeze(0 if packed else 1) for each in _projections(given))
        if packed:
            mixed = conv.causal_conv1d(x, **options, initial_state=history, output_final_state=True, **packed)[0]
        else:
            mixed = conv.causal_conv1d_update(x[:, 0], history, **options)[0][:, None]
        q, k, v, g, beta = _rule_inputs(case, weights, mixed, b, a)
        o, _ = rule(q, k, v, g=g, beta=beta, initial_state=state, **_RULE_OPTIONS, **packed)
        y = find(_FLA_NORM).rms_norm_gated(o, z.reshape(o.shape), weights.norm_weight, None, eps=weights.eps)
        return y.reshape(case.tokens, -1)

    return call
