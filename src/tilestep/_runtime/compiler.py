"""The one place where kernels are compiled.

Triton's own launcher specialises on every integer and address, so a new batch size or slice offset can compile
while serving. Here a launch states what the compiler may assume, and nothing else is looked at.
"""

import threading
from typing import Any

import torch

from tilestep._runtime import triton_compat
from tilestep._runtime.launch import Fixed, Launch, Multiple, Pointer, Typed, Wait, same_kind
from tilestep._runtime.plans import ALIGNMENT
from tilestep._runtime.target import Target

_ELEMENT_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i8",
}
_WITHOUT_E4M3 = {**_ELEMENT_TYPES, torch.float8_e4m3fn: "u8"}
_compiled: dict[tuple[object, ...], Any] = {}
_compiling = threading.Lock()


def compile_launch(launch: Launch, target: Target) -> Any:
    """The binary for `launch`, loaded on the target's device if it has one."""
    if target.vendor == "interpreter":
        return None
    signature = _signature_of(launch, target)
    # Without fusion, a result does not depend on how a tile happened to be scheduled. Kernels ask for an fma by name.
    options: dict[str, Any] = {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": launch.fuses}
    if launch.wait is not Wait.NONE and target.supports_pdl:
        options["launch_pdl"] = True
    if launch.registers and target.has_ptx:
        options["maxnreg"] = launch.registers
    parts = (tuple(part.items()) for part in (*signature, options))
    key = (id(launch.kernel), target, launch.alone, launch.cluster, *parts)
    if key not in _compiled:  # Asked outside the lock, so that a kernel which is ready never waits for another.
        with _compiling:
            if key not in _compiled:
                binary = _compiled[key] = _build(launch, signature, target, options)
                triton_compat.report_compilation(launch.kernel, signature, target.index, options)
                return binary
    return _compiled[key]


def _signature_of(launch: Launch, target: Target) -> triton_compat.Signature:
    element_types = _ELEMENT_TYPES if target.has_e4m3 else _WITHOUT_E4M3
    constants: dict[tuple[int, ...], Any] = {}
    divisors: dict[tuple[int, ...], int] = {}

    def type_of(value: Any, path: tuple[int, ...], scalar_type: str) -> Any:
        if value is None or isinstance(value, Fixed):
            constants[path] = value and value.value
            return "constexpr"
        if isinstance(value, Pointer):
            divisors[path] = ALIGNMENT if value.aligned else value.dtype.itemsize
            return "*" + element_types[value.dtype]
        if isinstance(value, tuple):
            _check_order(value)
            return same_kind(value, [type_of(item, (*path, index), "i64") for index, item in enumerate(value)])
        if isinstance(value, Multiple):
            divisors[path] = value.of
        return value.type if isinstance(value, Typed) else scalar_type

    types = {}
    for position, parameter in enumerate(launch.kernel.params):
        value = launch.args[parameter.name]
        given = Fixed(value) if parameter.is_constexpr else value
        # Triton 3.2 reads only integer annotations.
        types[parameter.name] = type_of(given, (position,), parameter.annotation_type or "fp32")
    return triton_compat.Signature(types, constants, divisors)


def _check_order(items: tuple[Any, ...]) -> None:
    """Refuse a tuple whose nested constants Triton 3.6 would turn into None: a constant or only tuples must follow."""

    def has_constant(value: Any) -> bool:
        return any(map(has_constant, value)) if isinstance(value, tuple) else isinstance(value, Fixed)

    last = max((i for i, item in enumerate(items) if item is None or isinstance(item, Fixed)), default=-1)
    if any(map(has_constant, items[last + 1 :])) and not all(isinstance(item, tuple) for item in items):
        raise RuntimeError(f"a {type(items).__name__} that holds a tuple with constants must end with a constant")


def _build(launch: Launch, signature: triton_compat.Signature, target: Target, options: dict[str, Any]) -> Any:
    binary = triton_compat.compile_kernel(launch.kernel, signature, target, options)
    if launch.alone:
        triton_compat.claim_shared_memory(binary, target.shared_bytes)
    if launch.cluster > 1:
        triton_compat.launch_in_clusters(binary, launch.cluster)
    if target.index is not None:
        with device_module(target).device(target.index):
            binary[1, 1, 1]  # Indexing loads the binary.
    return binary


def device_module(target: Target) -> Any:
    return torch.get_device_module("npu" if target.vendor == "npu" else "cuda")
