"""The one place where kernels are compiled and launched.

Triton's own launcher specialises on every integer and address, so a new batch size or slice offset can compile
while serving. Here a launcher states what the compiler may assume, and nothing else is looked at.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tilestep._core.intmath import round_up
from tilestep._core.plans import ALIGNMENT
from tilestep._core.target import Target

_ELEMENT_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i8",
}
_MAX_PROGRAMS = 2**31 - 2**16  # With room for a looping program to step past the last.


@dataclass(frozen=True)
class Pointer:
    """The address of one of a program's operands, or of a region of it."""

    operand: int
    dtype: torch.dtype
    aligned: bool = False
    region: slice | None = None  # Bytes of a scratch operand.

    @property
    def offset(self) -> int:
        return self.region.start if self.region else 0


@dataclass(frozen=True)
class Fixed:
    """A scalar that is compiled in, although its parameter may also take a run-time value."""

    value: int


@dataclass(frozen=True)
class Multiple:
    """A run-time integer that is always a multiple of `of`."""

    value: int
    of: int


class Operands:
    """Names the tensors that a program will be called with, in order."""

    def __init__(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._found = {name: (index, value) for index, (name, value) in enumerate(zip(names, values, strict=True))}

    @classmethod
    def of(cls, call: Any, out: Tensor) -> "Operands":
        """For `program(*call, out)`. The last operand is named "result"."""
        return cls((*call._fields, "result"), (*call, out))

    def pointer(self, name: str, aligned: bool = False) -> Pointer | None:
        return None if self._found[name][1] is None else self.required(name, aligned)

    def required(self, name: str, aligned: bool = False) -> Pointer:
        index, tensor = self._found[name]
        return Pointer(index, tensor.dtype, aligned)


class Scratch:
    """Lays out the regions of one byte buffer, so that a call allocates once."""

    def __init__(self, operand: int) -> None:
        self.operand = operand
        self.size = 0

    def take(self, dtype: torch.dtype, count: int) -> Pointer:
        start = self.size
        self.size += round_up(max(count, 1) * dtype.itemsize, 128)
        return Pointer(self.operand, dtype, True, slice(start, self.size))


def is_aligned(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.data_ptr() % ALIGNMENT == 0


def stride_of(tensor: Tensor | None, axis: int = 0) -> int:
    """The stride of an optional tensor, and 0 for an axis of one element, whose stride means nothing."""
    return 0 if tensor is None or tensor.shape[axis] == 1 else tensor.stride(axis)


@dataclass(frozen=True)
class Launch:
    """One kernel launch, with everything but its addresses.

    An argument is a Pointer, None, a Fixed, a Multiple, or a plain value: a constant where the parameter is a
    `tl.constexpr`, and otherwise a run-time scalar (or a tuple of them) of the parameter's annotated type.
    """

    kernel: Any
    grid: tuple[int, ...]
    args: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    chained: bool = False  # The kernel calls `wait_for_previous` before it touches what earlier kernels wrote.


def shared_out(kernel: Any, jobs: int, args: Mapping[str, Any], target: Target, matrix: bool = False) -> Launch:
    """A launch of a kernel that loops over `jobs_of`.

    A GPU gets a program for each job. Ascend, whose grids end at 65,535, gets one for each vector or `matrix` core.
    """
    _check_programs(jobs)
    if not target.ascend:
        return Launch(kernel, (jobs,), {**args, "jobs": None})
    return Launch(kernel, (min(jobs, target.cores // (2 if matrix else 1)),), {**args, "jobs": jobs})


def _check_programs(count: int) -> None:
    if count > _MAX_PROGRAMS:
        raise ValueError(f"this call needs {count} programs, and a device runs {_MAX_PROGRAMS}; split it")


_compiled: dict[tuple[object, ...], Any] = {}
_compiling = threading.Lock()
_watchers: list[list[Any]] = []


@contextmanager
def watch_compiles() -> Iterator[list[Any]]:
    """Collects the kernels that are compiled, or read from Triton's disk cache, inside the block."""
    seen: list[Any] = []
    _watchers.append(seen)
    try:
        yield seen
    finally:
        _watchers.pop()


def compile_launch(launch: Launch, target: Target) -> Any:
    """The binary for `launch`, loaded on the target's device if it has one."""
    if target.vendor == "interpreter":
        return None
    signature: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    divisors: dict[int, int] = {}
    for position, parameter in enumerate(launch.kernel.params):
        name, value = parameter.name, launch.args[parameter.name]
        if _is_constant(parameter, value):
            signature[name], constants[name] = "constexpr", _plain(value)
        elif isinstance(value, Pointer):
            signature[name] = "*" + _ELEMENT_TYPES[value.dtype]
            divisors[position] = ALIGNMENT if value.aligned else value.dtype.itemsize
        elif isinstance(value, tuple):
            signature[name] = ("i64",) * len(value)
        else:
            signature[name] = parameter.annotation_type or "fp32"  # Triton 3.2 reads only integer annotations.
            if isinstance(value, Multiple):
                divisors[position] = value.of
    # Unfused, a result does not depend on how a tile happened to be scheduled. Kernels ask for an fma by name.
    options: dict[str, Any] = {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": False}
    if launch.chained and target.chains:
        options["launch_pdl"] = True
    key = (id(launch.kernel), target, *signature.values(), *constants.values(), *divisors.items(), *options.items())
    with _compiling:
        if key not in _compiled:
            if target.vendor == "npu":
                # Triton 3.2 lists only the run-time arguments, and Ascend's compiler has no use for alignments.
                source = ASTSource(launch.kernel, {k: v for k, v in signature.items() if k not in constants}, constants)
            else:
                attributes = {(position,): [["tt.divisibility", divisor]] for position, divisor in divisors.items()}
                source = ASTSource(launch.kernel, signature, constants, attributes)
            _compiled[key] = _build(source, target, options)
        return _compiled[key]


def _build(source: Any, target: Target, options: dict[str, Any]) -> Any:
    binary = triton.compile(source, target=GPUTarget(target.vendor, target.arch, target.warp_size), options=options)
    if target.index is not None:
        with _on_device(target):
            binary[1, 1, 1]  # Indexing loads the binary.
    for seen in _watchers:
        seen.append(binary)
    return binary


def _on_device(target: Target) -> Any:
    return torch.get_device_module("npu" if target.vendor == "npu" else "cuda").device(target.index)


def _is_constant(parameter: Any, value: Any) -> bool:
    return parameter.is_constexpr or value is None or isinstance(value, Fixed)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Fixed | Multiple) else value


def build_program(target: Target, launches: Sequence[Launch]) -> Callable[..., None]:
    """A function of the operands that makes `launches` in order, on the current stream. Empty grids are skipped."""
    for launch in launches:
        _check_programs(launch.grid[0])
    binaries = [compile_launch(launch, target) for launch in launches]
    live = [(launch, binary) for launch, binary in zip(launches, binaries, strict=True) if all(launch.grid)]
    if target.vendor == "interpreter":
        return lambda *operands: _interpret([launch for launch, _ in live], operands)
    if target.index is None:
        return lambda *operands: None
    return _npu_program(target, live) if target.vendor == "npu" else _gpu_program(target.index, live)


def _npu_program(target: Target, launches: Sequence[tuple[Launch, Any]]) -> Callable[..., None]:
    steps = []
    for launch, binary in launches:
        given = [(parameter, launch.args[parameter.name]) for parameter in launch.kernel.params]
        values = [_plain(value) for parameter, value in given if not _is_constant(parameter, value)]
        steps.append((binary[(*launch.grid, 1, 1)[:3]], values))

    def program(*operands: Any) -> None:
        with _on_device(target):
            for run, values in steps:
                run(*(operands[v.operand].data_ptr() + v.offset if isinstance(v, Pointer) else v for v in values))

    return program


def _gpu_program(index: int, launches: Sequence[tuple[Launch, Any]]) -> Callable[..., None]:
    current_device = torch.cuda.current_device
    current_stream = triton.runtime.driver.active.get_current_stream
    steps = []
    for launch, binary in launches:
        values = [_plain(launch.args[name]) for name in launch.kernel.arg_names]
        # The launcher takes the grid, the stream, the function, its metadata and three profiler hooks first.
        head = [*(*launch.grid, 1, 1)[:3], None, binary.function, binary.packed_metadata, None, None, None]
        pointers = [
            (position, value.operand, value.offset)
            for position, value in enumerate(values, len(head))
            if isinstance(value, Pointer)
        ]
        steps.append((binary.run, head + values, pointers))

    def program(*operands: Any) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return program(*operands)
        stream = current_stream(index)
        for run, template, pointers in steps:
            arguments = template.copy()
            arguments[3] = stream
            for position, operand, offset in pointers:
                arguments[position] = operands[operand].data_ptr() + offset
            run(*arguments)
        return None

    return program


_interpreting = threading.Lock()


def _interpret(launches: Sequence[Launch], operands: Sequence[Any]) -> None:
    def resolve(value: Any) -> Any:
        if not isinstance(value, Pointer):
            return _plain(value)
        tensor = operands[value.operand].detach()
        return tensor[value.region].view(value.dtype) if value.region else tensor

    # The interpreter patches Triton's modules while it runs, and NumPy would warn of NaN in masked lanes.
    with _interpreting, np.errstate(all="ignore"):
        for launch in launches:
            launch.kernel[launch.grid](*(resolve(launch.args[name]) for name in launch.kernel.arg_names))
