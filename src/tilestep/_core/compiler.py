"""The one place where kernels are compiled.

Triton's own launcher specialises on every integer and address, so a new batch size or slice offset can compile
while serving. Here a launcher states what the compiler may assume, and nothing else is looked at.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tilestep._core.launch import Launch, Multiple, Pointer, is_constant, plain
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
        if is_constant(parameter, value):
            signature[name], constants[name] = "constexpr", plain(value)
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
        with on_device(target):
            binary[1, 1, 1]  # Indexing loads the binary.
    for seen in _watchers:
        seen.append(binary)
    return binary


def on_device(target: Target) -> Any:
    return torch.get_device_module("npu" if target.vendor == "npu" else "cuda").device(target.index)
