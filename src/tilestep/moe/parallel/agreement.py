"""These checks find out that the ranks made different calls of a method that uses collectives."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep._comm.ranks import Ranks
from tilestep._core.checks import FLOATS, checking_values
from tilestep.moe.parallel.shard import require_agreement
from tilestep.moe.parallel.step import Step

_TAG_BYTES = 16  # One would do, but this keeps a packet's alignment.


def require_one_dtype(codes: Sequence[int]) -> None:
    """`codes` holds each rank's `dtype_code`."""
    require_agreement([{"x's dtype, which an idle rank must match too": FLOATS[code]} for code in codes])


def compare_on_host(ranks: Ranks, rows: int | None, step: Step) -> None:
    """Compare the ranks' calls, collectively. The buffers are sized for `rows`, or with None for the tokens.

    Gloo aborts the process on a message of the wrong size, so its ranks always compare first. On a device's own group
    one rank may replay a graph while another makes the call, so there the hosts meet only on request.
    """
    if ranks.size > 1 and (not ranks.bypass_host(step.x.device) or checking_values()):
        sizes, dtypes = zip(*ranks.share_ints(-1 if rows is None else rows, step.dtype_code), strict=True)
        require_one_dtype(dtypes)
        require_agreement([{"max_rank_tokens or global_bs": size if size >= 0 else "a prefill's"} for size in sizes])


class DtypeWatch:
    """This compares x's dtype with no sync: each row of a packet names it, and a difference is remembered for good."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._different = torch.zeros(size, dtype=torch.bool, device=device)
        self._on_host = torch.zeros(size, dtype=torch.bool, device="cpu", pin_memory=device.type == "cuda")

    @classmethod
    def of(cls, ranks: Ranks, device: torch.device) -> "DtypeWatch | None":
        """Return the group's watch, or None if its hosts always compare."""
        if not ranks.bypass_host(device):
            return None
        if ranks.dtype_watch is None:
            with torch.inference_mode(False):
                ranks.dtype_watch = cls(ranks.size, device)
        return ranks.dtype_watch

    @staticmethod
    def tagged(packet: Tensor, dtype_code: int) -> Tensor:
        return F.pad(packet, (0, _TAG_BYTES), value=dtype_code)

    def guarded(self, out: Tensor, received: Tensor, dtype_code: int) -> Tensor:
        """Return `out`, as NaN from the first difference on. `received` has as many tagged rows from each rank."""
        if len(received):
            self._different |= received[:: len(received) // len(self._different), -1] != dtype_code
            self._on_host.copy_(self._different, non_blocking=True)
        return out.masked_fill_(self._different.any(), torch.nan)

    def check(self) -> None:
        if different := self._on_host.numpy().nonzero()[0].tolist():
            raise ValueError(
                f"{', '.join(f'rank {rank}' for rank in different)} called with another dtype of x; expected the same "
                "on every rank, idle ones included. Make a new group to go on"
            )
