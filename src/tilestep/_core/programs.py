"""The one place where kernels are launched: on a GPU, on an NPU or in the interpreter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from tilestep._core.compiler import compile_launch, on_device
from tilestep._core.launch import Launch, Pointer, check_programs, is_constant, plain
from tilestep._core.target import Target


def build_program(target: Target, launches: Sequence[Launch]) -> Callable[..., None]:
    """A function of the operands that makes `launches` in order, on the current stream. Empty grids are skipped."""
    for launch in launches:
        check_programs(launch.grid[0])
    binaries = [compile_launch(launch, target) for launch in launches]
    live = [(launch, binary) for launch, binary in zip(launches, binaries, strict=True) if all(launch.grid)]
    if target.vendor == "interpreter":
        from tilestep._core import interpreter

        return lambda *operands: interpreter.interpret([launch for launch, _ in live], operands)
    if target.index is None:
        return lambda *operands: None
    return _npu_program(target, live) if target.vendor == "npu" else _gpu_program(target.index, live)


def _npu_program(target: Target, launches: Sequence[tuple[Launch, Any]]) -> Callable[..., None]:
    steps = []
    for launch, binary in launches:
        given = [(parameter, launch.args[parameter.name]) for parameter in launch.kernel.params]
        values = [plain(value) for parameter, value in given if not is_constant(parameter, value)]
        steps.append((binary[(*launch.grid, 1, 1)[:3]], values))

    def program(*operands: Any) -> None:
        with on_device(target):
            for run, values in steps:
                run(*(operands[v.operand].data_ptr() + v.offset if isinstance(v, Pointer) else v for v in values))

    return program


def _gpu_program(index: int, launches: Sequence[tuple[Launch, Any]]) -> Callable[..., None]:
    current_device = torch.cuda.current_device
    current_stream = triton.runtime.driver.active.get_current_stream
    steps = []
    for launch, binary in launches:
        values = [plain(launch.args[name]) for name in launch.kernel.arg_names]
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
