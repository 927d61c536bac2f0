"""The worst kernel that can come before a call: it may let the call start at once, and it writes only much later."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

DELAY_NS = 500_000  # Longer than the host takes to launch a whole call.


@triton.jit(do_not_specialize=["count", "releases", "delay_ns"])
def copy_late(source_ptr, target_ptr, count, releases, delay_ns, BLOCK: tl.constexpr):
    if releases != 0:
        gdc_launch_dependents()
    deadline = globaltimer() + delay_ns
    now = globaltimer()
    while now < deadline:
        now = globaltimer()
    for first in range(0, count, BLOCK):
        places = first + tl.arange(0, BLOCK)
        tl.store(target_ptr + places, tl.load(source_ptr + places, places < count), places < count)


def write_late(target, source, releases):
    """Copy bytes in one program, which leaves the other cores to the call that follows."""
    copy_late[(1,)](source, target, len(source), int(releases), DELAY_NS, BLOCK=4096)
