"""What many tests share."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
NAN = float("nan")


@dataclass(frozen=True)
class Where:
    device: torch.device
    backend: str

    def floats(self, values):
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def flags(self, values):
        return torch.tensor(values, dtype=torch.bool, device=self.device)

    def far_apart(self, values, axis, stride=2**30):
        """`values` with a huge stride on one axis. The gaps are never touched, so a CPU never pays for them."""
        strides = list(values.movedim(axis, 0)[0].contiguous().stride())
        strides.insert(axis, stride)
        return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=self.device).copy_(values)


def spaced(tensor, step=3):
    """The same values with every stride multiplied, starting at an odd address."""
    strides = [stride * step for stride in tensor.contiguous().stride()]
    room = torch.zeros(tensor.numel() * step + 1, dtype=tensor.dtype, device=tensor.device)
    return room.as_strided(tensor.shape, strides, 1).copy_(tensor)


def cloned(arguments):
    return {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in arguments.items()}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def run_python(*arguments, interpret=False, **environment):
    """A child Python, which unlike this process need not be interpreting."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env.update(environment, **({"TRITON_INTERPRET": "1"} if interpret else {}))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=280, check=False)


def captured(call):
    """A CUDA graph of `call`, and what the call returned."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Work(TorchDispatchMode):
    """Counts the bytes of the new tensors that PyTorch makes: a measure of time and memory that needs no clock."""

    total = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and not function._schema.is_mutable:
            sizes = [leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            self.total += sum(sizes)
            self.largest = max([self.largest, *sizes])
        return result
