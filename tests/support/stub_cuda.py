"""A CUDA driver that runs nothing and records each launch, so that Triton's real launcher can be tested with no GPU."""

import ctypes
import os
import re
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

STREAM = 0x5151
CLUSTER_DIMENSION = 4  # A kind of launch attribute.
SOURCE = """
void (*on_launch)(void *, void *, void **);
int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
    on_launch(config, function, parameters);
    return 0;
}
int cuCtxGetCurrent(void **context) { *context = &on_launch; return 0; }
"""


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_uint), ("padding", ctypes.c_uint), ("value", ctypes.c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


def install(target, folder, binaries):
    """Make the stub Triton's driver. `binaries` gains each kernel once it is loaded. Returns the list of launches."""
    path, launches, loaded = folder / "libcuda.so.1", [], []
    callers = "".join(Path(nvidia.__file__).with_suffix(suffix).read_text() for suffix in (".c", ".py"))
    called = set(re.findall(r"\bcu[A-Z]\w+(?=\()", callers))
    source = SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in called if f" {name}(" not in SOURCE)
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    (folder / "libcuda.so").symlink_to(path)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, function, parameters):
        (binary,) = (binary for binary in binaries if binary.function == function)
        declared = re.findall(r"\.param \.[a-z](\d+)( \.ptr)?", binary.asm["ptx"].split(".entry")[1].split(")")[0])
        values = {"pointers": [], "scalars": []}
        for index, (bits, pointer) in enumerate(declared):
            value = int.from_bytes(ctypes.string_at(parameters[index], int(bits) // 8), "little")
            values["pointers" if pointer else "scalars"].append(value)
        config = config.contents
        setup = (*config.grid, *config.block, config.shared_bytes, config.attribute_count)
        attributes = {each.kind: tuple(each.value[:3]) for each in config.attributes[: config.attribute_count]}
        cluster = attributes.get(CLUSTER_DIMENSION)
        launches.append(SimpleNamespace(name=binary.name, setup=setup, cluster=cluster, stream=config.stream, **values))

    def load_binary(*arguments):
        """The module and function handles, registers, spills and the most threads."""
        loaded.append(arguments)
        return len(loaded), len(loaded), 32, 0, 1024

    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    torch.cuda.current_device, torch.cuda.device = lambda: 0, lambda index: nullcontext()
    driver = nvidia.CudaDriver()
    driver.keeps_alive = on_launch
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda index: STREAM
    driver.get_current_target = lambda: GPUTarget("cuda", target.arch, 32)
    driver.utils.get_device_properties = lambda index: {"max_shared_mem": target.shared_bytes}
    driver.utils.load_binary = load_binary
    triton.runtime.driver.set_active(driver)
    return launches
