"""Thread block clusters: on Hopper and later, a few programs run at the same time and can wait for each other."""

import triton
import triton.language as tl


@triton.jit
def _run(CODE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(CODE, "=r", [], tl.int32, False, 1)


@triton.jit
def place_in_cluster(SIZE: tl.constexpr, PTX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The number of this program's cluster, and its rank there. The interpreter runs them in that order."""
    program = _run("mov.u32 $0, %ctaid.x;") if SIZE > 1 and PTX else tl.program_id(0)
    return program // SIZE, program % SIZE


@triton.jit
def cluster_arrive(SIZE: tl.constexpr, PTX: tl.constexpr) -> None:
    """Tell the cluster that this program has finished the loads whose values it used. No store is flushed."""
    if SIZE > 1 and PTX:
        _run("barrier.cluster.arrive.relaxed.aligned; // $0")


@triton.jit
def cluster_wait(SIZE: tl.constexpr, PTX: tl.constexpr) -> None:
    """Block until every program of the cluster has arrived."""
    if SIZE > 1 and PTX:
        _run("barrier.cluster.wait.aligned; // $0")


@triton.jit
def cluster_share_stores(SIZE: tl.constexpr, PTX: tl.constexpr) -> None:
    """Block until every program of the cluster is here, and make all that they have stored visible to each other."""
    if SIZE > 1 and PTX:
        _run("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned; // $0")
