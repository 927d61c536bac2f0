"""Each check fails on a kernel that has its fault, and on no other."""

import pytest
import torch
import triton
import triton.language as tl
from findings import findings
from test_launches import slots_of_row

from tilestep._runtime.launch import Launch, Pointer
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import kernel_target


@triton.jit
def copy(source, target, count: tl.int32, FAULT: tl.constexpr):
    lanes = tl.arange(0, 65536 if FAULT == "too large" else 16384 if FAULT == "large unless single-buffered" else 64)
    for first in range(0, count, lanes.shape[0]):
        if FAULT == "reversed mask":
            values = tl.load(source + first + lanes, mask=count - first > lanes, other=0.0)
        elif FAULT == "scalar mask":
            values = tl.load(source + first - 1, mask=first > 0, other=0.0) + tl.load(
                source + lanes, mask=lanes < count
            )
        elif FAULT == "gather":
            values = tl.load(source + tl.load(source + first + lanes).to(tl.int32))
        elif FAULT == "large unless single-buffered":
            values = tl.load(source + first + lanes) * tl.load(source + count + first + lanes)
        else:
            values = tl.load(source + first + lanes, mask=lanes < count - first, other=0.0)
        tl.store(target + first + lanes, values, mask=lanes < count - first)
    if FAULT == "loop by hand":
        for place in range(count):
            tl.store(target + place, tl.load(source + place) + 1)
    if FAULT == "spin":
        while tl.atomic_cas(target, 1.0, 0.0) == 0:
            pass


def program_with(fault, target):
    pointers = {name: Pointer(place, torch.float32) for place, name in enumerate(("source", "target"))}
    pipeline = Pipeline(target, torch.device("cpu"))
    pipeline.add(Launch(copy, (1,), {**pointers, "count": 40, "FAULT": fault}))
    program = pipeline.build()
    return lambda *tensors: program(tensors, [], [tensor.data_ptr() for tensor in tensors])


@pytest.fixture
def findings_of(compiled):
    def compile_with(fault):
        program_with(fault, kernel_target("ascend", torch.device("cpu")))
        return findings(compiled[-1])

    return compile_with


def test_a_sound_kernel_has_no_findings(findings_of):
    assert findings_of("none") == []


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("too large", "overflows"),
        ("large unless single-buffered", "only on a retry"),
        ("reversed mask", "loses 1 of its masks"),
        ("scalar mask", "loses the masks of 1 scalar"),
        ("gather", "loops over the elements of an access"),
        ("loop by hand", "loops over elements of global memory"),
        ("spin", "holds a lock"),
    ],
)
def test_a_fault_is_found(findings_of, fault, finding):
    (found,) = findings_of(fault)
    assert finding in found


def test_the_direct_gather_becomes_a_scalar_loop(compiled):
    slots_of_row(1024, gather="direct")
    assert compiled and all("loops over the elements of an access" in "".join(findings(kernel)) for kernel in compiled)
