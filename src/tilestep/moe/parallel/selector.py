"""`select_comm_method` chooses how the ranks communicate."""

import os
from enum import Enum
from typing import NamedTuple

from tilestep._core.checks import check_flag, check_int

_MODE_VARIABLES = ("TILESTEP_FUSED_MC2", "VLLM_ASCEND_ENABLE_FUSED_MC2")
_CHIPS = (None, "a2", "a3")
_SMALL_GROUP = 16


class CommMethod(Enum):
    ALLGATHER = "allgather"
    MC2 = "mc2"
    FUSED_MC2 = "fused_mc2"
    ALLTOALL = "alltoall"


class CommChoice(NamedTuple):
    method: CommMethod
    reason: str


def resolve_mode(fused_mode: int | None) -> int:
    """Return the fused mode: 0 never fuses, 1 fuses every batch of a small group, and 2 fuses decode batches."""
    if fused_mode is not None:
        return check_int("fused_mode", fused_mode, 0, 2)
    for name in _MODE_VARIABLES:
        if value := os.environ.get(name, "").strip():
            if value not in ("0", "1", "2"):
                raise ValueError(f"{name} is {value!r}; expected 0, 1 or 2")
            return int(value)
    return 0


def select_comm_method(
    num_tokens: int,
    *,
    ep_size: int,
    capacity: int,
    quantized: bool,
    fused_mode: int | None = None,
    peer_memory: bool = True,
    chip: str | None = None,
) -> CommChoice:
    """Return the method for one layer and step. `num_tokens` is the largest count on any rank.

    `fused_mode=None` reads TILESTEP_FUSED_MC2, then VLLM_ASCEND_ENABLE_FUSED_MC2, and defaults to 0.
    """
    check_int("num_tokens", num_tokens, 0)
    check_int("ep_size", ep_size, 1)
    check_int("capacity", capacity, 1)
    quantized, peer_memory = check_flag("quantized", quantized), check_flag("peer_memory", peer_memory)
    if chip not in _CHIPS:
        raise ValueError(f'chip is {chip!r}; expected None, "a2" or "a3"')
    mode, fits = resolve_mode(fused_mode), num_tokens <= capacity
    if ep_size == 1:
        return CommChoice(CommMethod.ALLGATHER, "one rank has nothing to exchange")
    if chip == "a2":
        if fits and ep_size >= _SMALL_GROUP:
            return CommChoice(CommMethod.MC2, f"an A2 decodes on MC2 from {_SMALL_GROUP} ranks")
        return CommChoice(CommMethod.ALLGATHER, f"an A2 has MC2 only within the capacity, from {_SMALL_GROUP} ranks")
    fusable = quantized and peer_memory
    if mode == 1 and fusable and ep_size <= _SMALL_GROUP:
        return CommChoice(CommMethod.FUSED_MC2, f"fused mode 1 takes every batch on up to {_SMALL_GROUP} ranks")
    if not fits:
        return CommChoice(CommMethod.ALLTOALL, f"{num_tokens} tokens exceed the decode capacity of {capacity}")
    if mode and fusable:
        return CommChoice(CommMethod.FUSED_MC2, f"fused mode {mode} takes an int8 or FP8 layer's decode batches")
    if not mode:
        return CommChoice(CommMethod.MC2, "fusing is off (mode 0)")
    if not quantized:
        return CommChoice(CommMethod.MC2, "the fused kernels take int8 and FP8 weights only")
    return CommChoice(CommMethod.MC2, "the ranks have no peer memory, as when they are on different hosts")
