"""Ascend's own compiler, with no NPU: as far as HIVM, its low-level IR, with on-chip memory planned.

The last step, to a binary, needs `hivmc` from the CANN toolkit.
"""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import ascendnpuir
import triton
from triton._C.libtriton import ir
from triton.compiler.compiler import make_backend

_COMPILER = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
_ADAPTER = Path(triton.__file__).parent / "backends" / "ascend" / "triton-adapter-opt"
# As triton-ascend passes them by default, and then those that keep the IR and the memory plan.
# Threads would race to write that plan, and crash.
_FLAGS = (
    "--enable-auto-multi-buffer=true --enable-auto-bind-sub-block=true --enable-hfusion-compile=true "
    "--enable-hivm-compile=true --enable-triton-kernel-compile=true "
    "--save-temps=st --enable-memory-display --mlir-disable-threading"
)


@dataclass
class Kernel:
    name: str
    chip: str
    constants: dict
    types: list  # Of the run-time arguments.
    ttir: str
    masked_ttir: str  # After the pass that drops the masks which it cannot turn into a range.
    linalg: str
    log: str = ""
    hivm: str = ""
    on_chip: dict = field(default_factory=dict)  # Bytes in each memory: ub, cbuf (L1), cc (L0C).


def _run(*command, **options):
    # The limit is for a compiler that hangs. The slowest kernel, a combine of 32 routes, takes 25 s on an idle core.
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)


def to_linalg(source, target, options):
    """The stages of `triton.compile` that need no CANN."""
    backend = make_backend(target)
    parsed = backend.parse_options(options)
    context, stages = ir.context(), {}
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, parsed)
    metadata = {"target": target, **vars(parsed)}
    module = source.make_ir(parsed, backend.get_codegen_implementation(), backend.get_module_map(), context)
    module = stages["ttir"](module, metadata)
    try:
        linalg = stages["ttadapter"](module, metadata)
    except subprocess.CalledProcessError as error:
        if error.returncode < 0:  # A crash, which the library answers by trying again.
            raise
        raise RuntimeError(f"Ascend's adapter refuses {source.name}:\n{error.stderr.decode()[:3000]}") from None
    masked = _run(_ADAPTER, "--discrete-mask-access-conversion", input=str(module)).stdout
    return Kernel(
        source.name,
        target.arch,
        source.constants,
        list(source.signature.values()),
        str(module),
        masked,
        linalg,
    )


def to_hivm(kernel):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "k.mlir").write_text(re.sub(r', mix_mode\s*=\s*"[^"]*"', "", kernel.linalg))
        done = _run(_COMPILER, "k.mlir", f"--target={kernel.chip}", *_FLAGS.split(), "-o", "k", cwd=folder)
        kernel.log = done.stdout + done.stderr
        result = folder / "st" / "module.hivm.opt.mlir"
        kernel.hivm = result.read_text() if result.exists() else ""
        for plan in folder.rglob("memory_info_*.json"):
            for record in json.loads(plan.read_text())["Record"]:
                ends = [max(b["offset"], default=0) + b["extent"] // 8 for b in record["memory_info_array"]]
                kernel.on_chip[record["scope"]] = max([kernel.on_chip.get(record["scope"], 0), *ends])
    return kernel
