"""Running the IR that Ascend's adapter emits on this CPU, with every operand against a page that faults."""

import ctypes
import mmap
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import torch

_TO_BUFFERS = (
    "--convert-elementwise-to-linalg --empty-tensor-to-alloc-tensor --one-shot-bufferize=allow-return-allocs-from-loops"
)
_TO_LLVM = (
    "--convert-linalg-to-loops --expand-strided-metadata --lower-affine --arith-expand=include-bf16 "
    "--convert-scf-to-cf --convert-math-to-llvm --convert-arith-to-llvm --finalize-memref-to-llvm "
    "--convert-cf-to-llvm --convert-func-to-llvm --reconcile-unrealized-casts"
)
_SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
_libc = ctypes.CDLL(None, use_errno=True)


class OutOfBounds(AssertionError):
    """A kernel touched memory outside its operands."""


def _gather(call):
    """The body of `triton_gather`. An index outside the source would read other on-chip memory, so it aborts."""
    result, source, places, size, kind, count = call.groups()
    own = result[1:] + "_"
    return f"""%g{own}empty = tensor.empty() : tensor<{count}x{kind}>
        {result} = linalg.map ins({places} : tensor<{count}xi32>) outs(%g{own}empty : tensor<{count}x{kind}>)
        (%g{own}place: i32) {{
            %g{own}size = arith.constant {size} : i32
            %g{own}inside = arith.cmpi ult, %g{own}place, %g{own}size : i32
            cf.assert %g{own}inside, "a gather leaves its source"
            %g{own}index = arith.index_cast %g{own}place : i32 to index
            %g{own}value = tensor.extract {source}[%g{own}index] : tensor<{size}x{kind}>
            linalg.yield %g{own}value : {kind}
        }}"""


def _divide_in_fp32(division):
    """As the NPU divides int32 vectors."""
    result, left, right, shape = division.groups()
    own, ints, floats = f"%d{result[1:]}_", f"tensor<{shape}xi32>", f"tensor<{shape}xf32>"
    return f"""{own}left = arith.sitofp {left} : {ints} to {floats}
        {own}right = arith.sitofp {right} : {ints} to {floats}
        {own}ratio = arith.divf {own}left, {own}right : {floats}
        {own}most = arith.constant dense<2147483520.0> : {floats}
        {own}capped = arith.minimumf {own}ratio, {own}most : {floats}
        {result} = arith.fptosi {own}capped : {floats} to {ints}"""


def _portable(linalg):
    """Without what only Ascend's own tools know."""
    text = re.sub(r"^#loc.*\n| loc\((?:[^()]|\([^()]*\))*\)", "", linalg, flags=re.M)
    text = re.sub(r"^.*(annotation\.mark|gpu\.barrier|func\.func private @triton_gather).*\n", "", text, flags=re.M)
    text = re.sub(
        r"(%\w+) = (?:func\.)?call @triton_gather\w*\((%\w+), (%\w+), %\w+\) : \(tensor<(\d+)x(\w+)>, tensor<(\d+)x.*",
        _gather,
        text,
    )
    return re.sub(r"(%\w+) = arith\.divsi (%[\w#]+), (%[\w#]+) : tensor<([\dx]+)xi32>", _divide_in_fp32, text)


def _pipe(command, text):
    done = subprocess.run(command.split(), input=text, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, f"{command}\n{done.stderr[:3000]}"
    return done.stdout


class Executable:
    """Stands in for a compiled kernel: `executable[grid](*arguments)` takes addresses and scalars."""

    def __init__(self, kernel):
        self.name, self._kernel, self._function = kernel.name, kernel, None

    def _build(self):
        buffers = _pipe(f"mlir-opt-19 {_TO_BUFFERS}", _portable(self._kernel.linalg))
        # A strided copy would need MLIR's runtime library, where a loop needs nothing.
        buffers = re.sub(
            r"memref\.copy (%\S+), (%\S+) : (.*) to (memref.*)", r"linalg.copy ins(\1 : \3) outs(\2 : \4)", buffers
        )
        llvm = _pipe("mlir-translate-19 --mlir-to-llvmir", _pipe(f"mlir-opt-19 {_TO_LLVM}", buffers))
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            assembly = _pipe("llc-19 -O1 -mcpu=native -relocation-model=pic", llvm)
            _pipe(f"cc -shared -x assembler - -lm -o {library}", assembly)
            return getattr(ctypes.CDLL(str(library)), self.name)

    def __getitem__(self, grid):
        return lambda *arguments: self._launch(grid, arguments)

    def prepare(self):
        self._function = self._function or self._build()

    def _launch(self, grid, arguments):
        def memref(address):
            return [ctypes.c_void_p(address)] * 2 + [ctypes.c_int64(field) for field in (0, 0, 1)]

        values = [*memref(0), *memref(0)]  # The lock and the workspace.
        for kind, value in zip(self._kernel.types, arguments, strict=True):
            values += memref(value) if kind.startswith("*") else [_SCALARS[kind](value)]
        for program in reversed(range(grid[0])):  # The interpreter goes forwards.
            self._function(*values, *map(ctypes.c_int32, (*grid, program, 0, 0)))


def _guarded_copy(tensor, at_end):
    """The bytes that `tensor` spans, in shared memory that starts or ends at a guard page."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    room = -(-flat.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    guard = 256 * mmap.PAGESIZE  # Wide, since a wrong row is a whole stride away.
    pages = torch.frombuffer(mmap.mmap(-1, room + 2 * guard), dtype=torch.uint8)
    for offset in (0, guard + room):
        assert _libc.mprotect(ctypes.c_void_p(pages.data_ptr() + offset), ctypes.c_size_t(guard), 0) == 0
    first = guard + (room - flat.nbytes if at_end else 0)
    return _Guarded(pages, first, flat)


class _Guarded:
    def __init__(self, pages, first, flat):
        self._pages, self._first, self._flat = pages, first, flat
        self._copy = pages[first : first + flat.nbytes].view(flat.dtype).copy_(flat)
        self._before = self._copy.view(torch.uint8).clone()

    def data_ptr(self):
        return self._pages.data_ptr() + self._first

    def write_back(self):
        if not torch.equal(self._before, self._copy.view(torch.uint8)):
            self._flat.copy_(self._copy)


def between_guards(program, operands):
    """Run `program(*operands)` twice in child processes: with guards just before the operands, and just after."""
    for at_end in (False, True):
        copies = {}
        for tensor in filter(torch.is_tensor, operands):
            if id(tensor) not in copies:
                copies[id(tensor)] = _guarded_copy(tensor, at_end)
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.signal(signal.SIGSEGV, signal.SIG_DFL)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(120)
                _libc.mallopt(-6, 0xA5)  # M_PERTURB: fresh on-chip buffers hold rubbish.
                program(*(copies.get(id(operand), operand) for operand in operands))
                status = 0
            finally:
                os._exit(status)
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            raise (OutOfBounds if code == -signal.SIGSEGV else AssertionError)(f"the kernel ended with status {code}")
    for copy in copies.values():
        copy.write_back()
