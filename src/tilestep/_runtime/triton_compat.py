"""Every name of Triton's that its documentation does not promise. Check this file against each new release."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tilestep._core.extras import release

try:
    from triton.language.extra.cuda import gdc_launch_dependents as gdc_launch_dependents
    from triton.language.extra.cuda import gdc_wait as gdc_wait
except ImportError:  # Triton for Ascend has no PDL.
    gdc_launch_dependents = gdc_wait = None

HAS_ASCEND = "ascend" in backends
# The releases for which a test shows that `launcher` is called just as Triton's public path calls it.
TESTED_LAUNCHERS = ((3, 6), (3, 7), (3, 8), (3, 9))
_interpreting = threading.Lock()


class Signature(NamedTuple):
    """What a kernel is compiled for. A path is a parameter's position, and then an index for each tuple around it."""

    types: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    divisors: dict[tuple[int, ...], int]


def is_interpreting() -> bool:
    return triton.knobs.runtime.interpret if hasattr(triton, "knobs") else os.environ.get("TRITON_INTERPRET") == "1"


def describe_device(index: int) -> tuple[Any, dict[str, Any]]:
    """The current device's compile target, and the properties of device `index`."""
    driver = triton.runtime.driver.active
    return driver.get_current_target(), driver.utils.get_device_properties(index)


def stream_getter() -> Callable[[int], int]:
    """A function from a device's index to the handle of its current stream."""
    return triton.runtime.driver.active.get_current_stream


# triton-ascend 3.2's adapter reads freed memory on some kernels, and then aborts in a few runs of a hundred.
_NPU_RETRIES = 4


def compile_kernel(kernel: Any, signature: Signature, target: Any, options: dict[str, Any]) -> Any:
    if target.vendor == "npu":
        # Triton 3.2 lists only the run-time arguments, and Ascend's compiler has no use for alignments.
        constants = {kernel.arg_names[position]: value for (position,), value in signature.constants.items()}
        source = ASTSource(kernel, {k: v for k, v in signature.types.items() if k not in constants}, constants)
    else:
        attributes = {path: [["tt.divisibility", divisor]] for path, divisor in signature.divisors.items()}
        source = ASTSource(kernel, signature.types, signature.constants, attributes)
    chip = GPUTarget(target.vendor, target.arch, target.warp_size)
    for _ in range(_NPU_RETRIES if target.vendor == "npu" else 0):
        try:
            return triton.compile(source, target=chip, options=options)
        except CalledProcessError as error:
            if error.returncode >= 0:  # It refused the kernel, and was not killed by a signal.
                raise
    return triton.compile(source, target=chip, options=options)


def claim_shared_memory(binary: Any, nbytes: int) -> None:
    """Make a binary that is not yet loaded take at least `nbytes` of shared memory. An untested Triton skips this."""
    if has_tested_launcher() and binary.metadata.shared < nbytes:
        _change_launch(binary, shared=nbytes)


def launch_in_clusters(binary: Any, size: int) -> None:
    """Make a binary start `size` programs for each place in the grid. Compiling with `num_ctas` would split tensors."""
    _change_launch(binary, num_ctas=size)


def _change_launch(binary: Any, **changes: int) -> None:
    binary.metadata = binary.metadata._replace(**changes)
    binary.packed_metadata = triton.compiler.make_backend(binary.metadata.target).pack_metadata(binary.metadata)


def report_compilation(kernel: Any, signature: Signature, device: int | None, options: dict[str, Any]) -> None:
    """Call the hook that Triton calls after it compiles a kernel. vLLM's JIT monitor listens there, and may raise."""
    if not hasattr(triton, "knobs") or not (hook := getattr(triton.knobs.runtime, "jit_post_compile_hook", None)):
        return
    key = repr((signature, options))
    hook(
        key=key,
        repr=f"{kernel.__name__}{options}",
        fn=SimpleNamespace(module=kernel.fn.__module__, name=kernel.__name__, jit_function=kernel),
        compile={"key": key, "signature": signature.types, "constants": signature.constants, "device": device}
        | options,
        is_manual_warmup=False,
        already_compiled=False,
    )


def has_tested_launcher() -> bool:
    """Return whether we may call this Triton's launcher directly. Others take the slower `binary[grid](*arguments)`."""
    return release(triton.__version__) in TESTED_LAUNCHERS


class Launcher(NamedTuple):
    """`run` takes the grid, the stream, the `header`, and then the kernel's arguments, in one tuple if it `packs`."""

    run: Callable[..., None]
    header: tuple[Any, ...]
    packs: bool


def launcher(binary: Any) -> Launcher:
    """Return the innermost launcher that can start this binary. Launch hooks are None.

    From Triton 3.7, NVIDIA's compiled one has a wrapper in Python that costs a microsecond. It only adds the scratch
    that Triton's profiler or sanitiser needs, so a kernel with none goes past it.
    """
    outer, metadata, hooks = binary.run, binary.metadata, (None, None, None)
    is_known = metadata.target.backend == "cuda" and release(triton.__version__) >= (3, 7)
    if not is_known or metadata.global_scratch_size or metadata.profile_scratch_size or metadata.instrumentation_mode:
        return Launcher(outer, (binary.function, binary.packed_metadata, *hooks), packs=False)
    launch, scratch = (outer.launch_cooperative_grid, outer.launch_pdl, binary.packed_metadata), (None, None)
    header = (binary.function, *launch, *hooks, *scratch, outer.arg_annotations, outer.kernel_signature)
    return Launcher(outer.launch, header, packs=True)


def interpret(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    # The interpreter patches Triton's modules while it runs, and NumPy would warn of NaN in masked lanes.
    with _interpreting, np.errstate(all="ignore"), _patched_interpreter():
        kernel[grid](*arguments)


@contextmanager
def _patched_interpreter() -> Iterator[None]:
    """Patch three faults of Triton's interpreter for one launch. A Triton without these private names is left alone."""
    from triton.runtime import interpreter

    if not all(hasattr(interpreter, name) for name in ("_patch_lang", "_implicit_cvt", "interpreter_builder")):
        yield
        return
    splat, patch_language = interpreter.interpreter_builder.create_splat, interpreter._patch_lang
    convert = interpreter._implicit_cvt
    patched: dict[str, Any] = {}

    def typed_splat(shape: Any, value: Any) -> Any:
        """The interpreter broadcasts a scalar comparison in its operands' type, which 3.9 refuses as a mask."""
        return splat(shape, interpreter.TensorHandle(value.data, tl.int1) if value.data.dtype == np.bool_ else value)

    def patch_once(function: Any) -> Any:
        """The interpreter patches the language again for every step that a kernel calls, which is slow."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def convert_argument(value: Any) -> Any:
        """The interpreter gives a kernel its constants as plain values. Those inside a tuple must come so too."""
        return value.value if isinstance(value, tl.constexpr) else convert(value)

    interpreter.interpreter_builder.create_splat, interpreter._patch_lang = typed_splat, patch_once
    interpreter._implicit_cvt = convert_argument
    try:
        yield
    finally:
        interpreter.interpreter_builder.create_splat, interpreter._patch_lang = splat, patch_language
        interpreter._implicit_cvt = convert
