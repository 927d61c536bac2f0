"""Programmatic dependent launch (PDL): on Hopper and later, a kernel can start while the one before it drains.

Whatever a kernel touches before it waits must be declared in its launch's `early`.
"""

import triton
import triton.language as tl

from tilestep._runtime.triton_compat import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Block until the kernel before this one has finished and its writes are visible."""
    if PDL:
        gdc_wait()


@triton.jit
def pdl_release(PDL: tl.constexpr) -> None:
    """Trigger the next kernel's launch (`gdc_launch_dependents`). That kernel runs as far as its own wait."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait_then_release(PDL: tl.constexpr) -> None:
    """Wait, then trigger. The next kernel may then read our predecessors' outputs before it waits, but not ours."""
    pdl_wait(PDL)
    pdl_release(PDL)


@triton.jit
def publish_stores(PDL: tl.constexpr) -> None:
    """Complete this program's stores for the whole GPU, so that a kernel which it then triggers may read them early."""
    if PDL:
        tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, False, 1)
    tl.debug_barrier()
