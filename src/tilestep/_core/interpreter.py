"""Running launches in Triton's interpreter."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton.language as tl

from tilestep._core.launch import Launch, Pointer, plain

_interpreting = threading.Lock()


def interpret(launches: Sequence[Launch], operands: Sequence[Any]) -> None:
    def resolve(value: Any) -> Any:
        if not isinstance(value, Pointer):
            return plain(value)
        tensor = operands[value.operand].detach()
        return tensor[value.region].view(value.dtype) if value.region else tensor

    # The interpreter patches Triton's modules while it runs, and NumPy would warn of NaN in masked lanes.
    with _interpreting, np.errstate(all="ignore"), _boolean_masks():
        for launch in launches:
            launch.kernel[launch.grid](*(resolve(launch.args[name]) for name in launch.kernel.arg_names))


@contextmanager
def _boolean_masks() -> Iterator[None]:
    """The interpreter broadcasts a scalar comparison in its operands' type. Triton 3.9 then refuses it as a mask."""
    from triton.runtime.interpreter import TensorHandle
    from triton.runtime.interpreter import interpreter_builder as builder

    splat = builder.create_splat

    def typed_splat(shape: Any, value: Any) -> Any:
        return splat(shape, TensorHandle(value.data, tl.int1) if value.data.dtype == np.bool_ else value)

    builder.create_splat = typed_splat
    try:
        yield
    finally:
        del builder.create_splat
