"""What a launch asks the L2 cache for, so that the memory stays busy while kernels wait for each other."""

from typing import NamedTuple

from tilestep._core.intmath import ceil_div, round_up
from tilestep._runtime.launch import Fixed, Pointer
from tilestep._runtime.target import Target

_LINE_BYTES = 128


class Shares(NamedTuple):
    """The argument of `prefetch_share`. Program p asks for SHARE bytes from START + p SHARE, and for none past END."""

    ptr: Pointer | None = None
    START: Fixed = Fixed(0)
    END: Fixed = Fixed(0)
    SHARE: Fixed = Fixed(0)
    BULK: Fixed = Fixed(False)


class Ahead(NamedTuple):
    """What a layer's kernels may fetch. The default is nothing."""

    next_weight: Pointer | None = None  # It is contiguous, and starts on a multiple of 16 bytes.
    router_bytes: int = 0  # Its first bytes are the router's to fetch.
    down_bytes: int = 0  # The bytes after those are for the experts' second product.
    w2: bool = False
    bulk: bool = False

    def for_router(self, programs: int) -> Shares:
        return self._shares(0, self.router_bytes, programs)

    def for_down(self, programs: int) -> Shares:
        return self._shares(self.router_bytes, self.down_bytes, programs)

    def _shares(self, start: int, count: int, programs: int) -> Shares:
        if self.next_weight is None or not count:
            return Shares()
        share = round_up(ceil_div(count, programs), _LINE_BYTES)
        return Shares(self.next_weight, Fixed(start), Fixed(start + count), Fixed(share), Fixed(self.bulk))


def can_prefetch(target: Target) -> bool:
    """The interpreter works out the addresses too, so that they can be tested."""
    return target.supports_pdl or target.vendor == "interpreter"
