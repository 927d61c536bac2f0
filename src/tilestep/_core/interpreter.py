"""Running launches in Triton's interpreter."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tilestep._core.launch import Launch, Pointer, plain

_interpreting = threading.Lock()


def interpret(launches: Sequence[Launch], operands: Sequence[Any]) -> None:
    def resolve(value: Any) -> Any:
        if not isinstance(value, Pointer):
            return plain(value)
        tensor = operands[value.operand].detach()
        return tensor[value.region].view(value.dtype) if value.region else tensor

    # The interpreter patches Triton's modules while it runs, and NumPy would warn of NaN in masked lanes.
    with _interpreting, np.errstate(all="ignore"):
        for launch in launches:
            with _mended():
                launch.kernel[launch.grid](*(resolve(launch.args[name]) for name in launch.kernel.arg_names))


@contextmanager
def _mended() -> Iterator[None]:
    """Two changes to the interpreter, for one launch. A Triton without these private names runs as it is."""
    if not hasattr(interpreter, "_patch_lang") or not hasattr(interpreter, "interpreter_builder"):
        yield
        return
    splat, patch_language = interpreter.interpreter_builder.create_splat, interpreter._patch_lang
    patched: dict[str, Any] = {}

    def typed_splat(shape: Any, value: Any) -> Any:
        """It broadcasts a scalar comparison in its operands' type, and Triton 3.9 then refuses that as a mask."""
        return splat(shape, interpreter.TensorHandle(value.data, tl.int1) if value.data.dtype == np.bool_ else value)

    def patch_once(function: Any) -> Any:
        """It patches the language again for every step that a kernel calls, which takes most of its time."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    interpreter.interpreter_builder.create_splat, interpreter._patch_lang = typed_splat, patch_once
    try:
        yield
    finally:
        interpreter.interpreter_builder.create_splat, interpreter._patch_lang = splat, patch_language
