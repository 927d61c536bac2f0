"""This is vLLM Ascend's fused decode operator, with its own argument names."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep._comm.peer_memory import NoPeerMemory
from tilestep._comm.ranks import Ranks
from tilestep._core.checks import FLOATS, check_int
from tilestep._runtime.target import choose_backend
from tilestep.formats import FORMATS
from tilestep.moe import arguments
from tilestep.moe.activations import Activation
from tilestep.moe.parallel.agreement import DtypeWatch
from tilestep.moe.parallel.methods import fused, mc2
from tilestep.moe.parallel.shard import Shard, require_agreement
from tilestep.moe.parallel.step import Step, check_step
from tilestep.moe.weights import ExpertWeights
from tilestep.moe.weights.banks import Bank

_CAPACITY, _TIMEOUT = 256, 60.0
_NAMES = ("gmm1_permuted_weight", "gmm2_weight", "gmm1_permuted_weight_scale", "gmm2_weight_scale")


def dispatch_gmm_combine_decode(
    x: Tensor,
    expert_ids: Tensor,
    gmm1_permuted_weight: Bank,
    gmm1_permuted_weight_scale: Bank,
    gmm2_weight: Bank,
    gmm2_weight_scale: Bank,
    expert_scales: Tensor,
    expert_smooth_scales: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    group_ep: Any = None,
    ep_rank_size: int = 0,
    ep_rank_id: int = 0,
    moe_expert_num: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Run dispatch, both grouped matmuls, SwiGLU and combine on FUSED_MC2, and return (out, expert_token_nums).

    The int8 weights are input-major, [experts, hidden, 2 * intermediate] with gate columns first and
    [experts, intermediate, hidden]: a tensor, a list of that one tensor, or a list with a tensor per expert. They run
    at full speed as transposed views of `ExpertWeights`' layout. `global_bs` is the number of ranks times the largest
    batch, or 0 when all are equal. The first call allocates windows, so make it outside graph capture.

    Float weights run on MC2, and their scales are not read.
    """
    if expert_smooth_scales is not None:
        raise ValueError("expert_smooth_scales is given; smooth scales are not implemented, so expected None")
    check_int("shared_expert_num", shared_expert_num, 1, 1)
    check_int("quant_mode", quant_mode, 0, 0)
    ranks = Ranks.of(None if group_ep == "" else group_ep, "group_ep")
    claimed = check_int("ep_rank_size", ep_rank_size, 0), check_int("ep_rank_id", ep_rank_id, 0)
    if ep_rank_size and claimed != (ranks.size, ranks.rank):
        raise ValueError(
            f"ep_rank_id and ep_rank_size say rank {ep_rank_id} of {ep_rank_size}; "
            f"expected rank {ranks.rank} of {ranks.size}, as group_ep says"
        )
    arguments.check_routes(
        x, expert_ids, expert_scales, x_active_mask, ("expert_ids", "expert_scales", "x_active_mask")
    )
    weights = _wrap((gmm1_permuted_weight, gmm2_weight, gmm1_permuted_weight_scale, gmm2_weight_scale))
    shared_ranks = check_int("shared_expert_rank_num", shared_expert_rank_num, 0, ranks.size - 1)
    experts = _count_experts(check_int("moe_expert_num", moe_expert_num, 0), weights, ranks, shared_ranks)
    if check_int("global_bs", global_bs, 0) % ranks.size or 0 < global_bs < len(x) * ranks.size:
        raise ValueError(f"global_bs is {global_bs}; expected 0, or {ranks.size} times the largest batch of any rank")
    rows = global_bs // ranks.size or len(x)
    chosen = choose_backend(backend, x.device)
    shard = Shard(ranks, weights, None, experts, shared_ranks, expert_ids.shape[1], Activation(), chosen)
    step = Step(x, expert_ids, expert_scales, x_active_mask, None)
    check_step(shard, step)
    settings = {**shard.layout, "the weights' format": weights.format}
    if (layout := tuple(settings.values())) not in ranks.agreed:
        require_agreement(ranks.share(settings))
        ranks.agreed.add(layout)
    with torch.no_grad():
        if fused.serves(weights):
            try:
                windows = fused.open_windows(shard, _CAPACITY)
            except NoPeerMemory as error:
                warnings.warn(f"dispatch_gmm_combine_decode runs on MC2, unfused, since {error}", stacklevel=2)
            else:
                windows.check()
                return fused.run(shard, step, rows, windows, _TIMEOUT)
        if watch := DtypeWatch.of(ranks, x.device):
            watch.check()
        return mc2.run(shard, step, rows)


def _count_experts(given: int, weights: ExpertWeights, ranks: Ranks, shared_ranks: int) -> int:
    holders = ranks.size - shared_ranks
    if not given and not shared_ranks:
        return weights.num_experts * holders
    expected = 1 if ranks.rank < shared_ranks else given / holders
    if check_int("moe_expert_num", given, 1) % holders or weights.num_experts != expected:
        raise ValueError(
            f"moe_expert_num is {given} over {holders} ranks, so rank {ranks.rank} should hold {expected:g} experts, "
            f"but gmm1_permuted_weight has {weights.num_experts}"
        )
    return given


def _wrap(given: Sequence[Any]) -> ExpertWeights:
    banks, floats = [], False
    for name, bank in zip(_NAMES, given, strict=True):
        if floats and "scale" in name:
            break
        tensors = list(bank) if isinstance(bank, (list, tuple)) else [bank]
        matrix = "scale" not in name
        if not tensors or not all(isinstance(t, Tensor) and t.dim() > matrix for t in tensors):
            raise TypeError(f"{name} must be a tensor or a list of tensors, got {bank!r:.60}")
        floats = tensors[0].dtype in FLOATS and matrix
        if matrix and not floats and tensors[0].dtype not in FORMATS["int8"].code_dtypes:
            raise TypeError(f"{name} has dtype {tensors[0].dtype}; expected torch.int8, or a float dtype")
        tensors = [t.mT for t in tensors] if matrix else tensors
        one_expert = tensors[0].dim() == 1 + matrix
        banks.append(tensors if len(tensors) > 1 else tensors[0][None] if one_expert else tensors[0])
    try:
        return ExpertWeights(*banks) if all(isinstance(bank, Tensor) for bank in banks) else _listed(banks)
    except (TypeError, ValueError) as error:
        raise type(error)(f"with w13 = gmm1_permuted_weight and w2 = gmm2_weight, both transposed: {error}") from error


_tables: dict[object, tuple[str, tuple[int, ...], Tensor | None, list[Any]]] = {}


def _listed(banks: Sequence[Any]) -> ExpertWeights:
    """Uploading a table of addresses cannot be captured in a graph, so each is kept as long as its weights."""
    tensors = [tensor for bank in banks for tensor in (bank if isinstance(bank, list) else [bank])]
    key = tuple((t.data_ptr(), t.shape, t.stride(), t.dtype, t.device) for t in tensors)
    if key not in _tables:
        format, (table, *_), numbers, _ = ExpertWeights(*banks)._pack()
        watchers = [weakref.ref(t.untyped_storage(), lambda _: _tables.pop(key, None)) for t in tensors]
        _tables[key] = format, tuple(numbers), table, watchers
    format, layouts, table, _ = _tables[key]
    return ExpertWeights._unpack(format, [table, *tensors], layouts, [])
