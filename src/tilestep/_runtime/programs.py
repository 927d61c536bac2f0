"""The one place where kernels are launched: on a GPU, on an NPU or in Triton's interpreter.

A program is a generated function of a call's values, sizes and addresses. For a slot mapping it comes to this:

    stream = current_stream(0)
    programs = -(-sizes[9] // 128)
    if programs: launch(programs, 1, 1, stream, ..., addresses[0], addresses[2], ..., sizes[7], sizes[9], ...)
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton.language as tl

from tilestep._runtime import compiler, triton_compat
from tilestep._runtime.codegen import Function
from tilestep._runtime.launch import Fixed, Launch, Multiple, Pointer, Typed, pointers_in, same_kind
from tilestep._runtime.target import Target


def build_program(
    launches: Sequence[Launch], scratch_bytes: int, target: Target, device: torch.device
) -> Callable[..., None]:
    """Compile `launches`, and return a function that runs them in order on the current stream, skipping empty grids."""
    function = Function("program", "values, sizes, addresses")
    source, interpreted = function.expression, target.vendor == "interpreter"
    binaries = [compiler.compile_launch(launch, target) for launch in launches]
    if target.index is not None:
        module = compiler.device_module(target)
        function.add(f"if {source(module.current_device)}() != {target.index}:")
        function.add(f"    with {source(module.device)}({target.index}): return program(values, sizes, addresses)")
        if target.vendor != "npu":
            function.add(f"stream = {source(triton_compat.stream_getter())}({target.index})")
    arguments = tuple(value for launch in launches for value in launch.args.values())
    if any(region.operand is None for region in pointers_in(arguments)):
        options = f"dtype={source(torch.uint8)}, device={source(device)}"
        function.add(f"scratch = {source(torch.empty)}({source(scratch_bytes)}, {options})")
        function.add("scratch_address = scratch.data_ptr()")
    for launch, binary in zip(launches, binaries, strict=True):
        grid = [source(size) for size in (*launch.grid, 1, 1)[:3]]
        if interpreted:
            call = _interpreter_call(function, launch, ", ".join([f"({grid[0]}) * {launch.cluster}", *grid[1:]]))
        elif target.index is None:
            continue  # Tests assume a target with no device in order to compile for it.
        else:
            call = _device_call(function, launch, binary, ", ".join(grid), target)
        function.add(f"if {grid[0]}: {call}")
    function.add("return None")
    return function.compile()


def _device_argument(function: Function, value: Any) -> str:
    if isinstance(value, Pointer):
        if value.operand is None:
            return f"scratch_address + {function.expression(value.offset)}"
        return f"addresses[{value.operand}]"
    if isinstance(value, tuple):
        return function.local(f"({''.join(f'{_device_argument(function, item)}, ' for item in value)})")
    if isinstance(value, Fixed):
        return "None"  # It is compiled in, and the launcher only counts it.
    return function.expression(value.value if isinstance(value, Multiple | Typed) else value)


def _device_call(function: Function, launch: Launch, binary: Any, grid: str, target: Target) -> str:
    given = [None if parameter.is_constexpr else launch.args[parameter.name] for parameter in launch.kernel.params]
    sources = [_device_argument(function, value) for value in given]
    if target.vendor == "npu":  # Triton 3.2 takes only the run-time arguments.
        return f"{function.expression(binary)}[{grid}]({', '.join(source for source in sources if source != 'None')})"
    arguments = ", ".join(sources)
    if not triton_compat.has_tested_launcher():
        return f"{function.expression(binary)}[{grid}]({arguments}, stream=stream)"
    run, header, packs = triton_compat.launcher(binary)
    arguments = f"({arguments},)" if packs else arguments
    return f"{function.expression(run)}({grid}, stream, {', '.join(map(function.expression, header))}, {arguments})"


def _interpreter_call(function: Function, launch: Launch, grid: str) -> str:
    """The interpreter takes tensors where a device takes addresses."""
    source = function.expression

    def argument(value: Any) -> str:
        if isinstance(value, Pointer):
            dtype = source(torch.uint8 if value.dtype == torch.float8_e4m3fn else value.dtype)
            if value.operand is None:
                return f"scratch.narrow(0, {source(value.offset)}, {source(value.nbytes)}).view({dtype})"
            return f"values[{value.operand}].detach().view({dtype})"
        if isinstance(value, tuple):
            items = (source(tl.constexpr(v.value)) if isinstance(v, Fixed) else argument(v) for v in value)
            return f"{source(partial(same_kind, value))}([{', '.join(items)}])"
        return source(value.value if isinstance(value, Fixed | Multiple | Typed) else value)

    arguments = ", ".join(argument(launch.args[name]) for name in launch.kernel.arg_names)
    return f"{source(triton_compat)}.interpret({source(launch.kernel)}, ({grid}), {arguments})"
