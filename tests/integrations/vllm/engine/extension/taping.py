"""A worker extension that gives a CPU engine the `step` part, with a tape of calls in the place of each CUDA graph.

As a graph does, a tape repeats torch's and Triton's launches on the tensors and numbers that they first had, and runs
none of the Python between them. TAPE_FAULT=stale leaves the buffers' addresses out of the graphs' keys.
"""

import os
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor
from vllm.model_executor.layers import vocab_parallel_embedding as embeddings
from vllm.v1.sample.ops import topk_topp_sampler

from tilestep import screened_logits
from tilestep.integrations.common import head
from tilestep.integrations.common.graphs import Captured
from tilestep.integrations.common.patches import rebind
from tilestep.integrations.vllm.step import drafts, obstacles, replays, steady


class Tape(TorchDispatchMode):
    current = None

    def __init__(self):
        super().__init__()
        self.calls, self.is_ahead = [], True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        if self.is_ahead:  # Taping ran the calls, which a capture does not.
            self.is_ahead = False
            return
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if "scheduler_metadata" in str(function):  # A CPU's attention plans with pointers into this tensor.
                    old.set_(new)
                elif torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def launch_and_tape(executor, *args, launch=GridExecutor.__call__, **kwargs):
    if Tape.current:
        Tape.current.calls.append((launch, (executor, *args), kwargs, None))
    with _disable_current_modes():
        launch(executor, *args, **kwargs)


class Taper:
    def __init__(self, device):
        pass

    def capture(self, function):
        with Tape() as tape:
            Tape.current = tape
            try:
                return Captured(tape.replay, function())
            finally:
                Tape.current = None


def sample_from_one_buffer(steps, runner, stock, hidden, *rest, sample=steady.SteadySteps.sample):
    """A model's graph always writes its result to the same address."""
    buffer = vars(runner).setdefault("taped_hidden", hidden.new_empty(runner.max_num_tokens, hidden.shape[1]))
    return sample(steps, runner, stock, buffer[: len(hidden)].copy_(hidden), *rest)


def keep_the_drafter_whole(drafter, patches):
    """Each pass through its model is one entry of the tape, as it would be one graph of the drafter's own."""
    for name in ("_prefill", "_decode"):
        patches.set(drafter, name, partial(launch_and_tape, getattr(drafter, name), launch=call_off_the_tape))


def call_off_the_tape(function, *args, **kwargs):
    tape, Tape.current = Tape.current, None
    function(*args, **kwargs)
    Tape.current = tape


def draft_from_one_buffer(own, stock, batch, metadata, slots, hidden, *rest, propose=drafts.Drafts.propose, **named):
    return propose(own, stock, batch, metadata, slots, own._runner.taped_hidden[: len(hidden)], *rest, **named)


def top_k_in_pytorch(logits, k, p, **hints):
    """The interpreter cannot run vLLM's kernel, and the older build of its CPU operators has none."""
    return logits if k is None and p is None else topk_topp_sampler.apply_top_k_top_p_pytorch(logits, k, p)


if not torch.cuda.is_available():
    GridExecutor.__call__, replays.Capturer = launch_and_tape, Taper
    steady.has_full_graph, obstacles.without_graphs = (lambda graph: True), (lambda runner: None)
    drafts.refuse_eager_drafts = keep_the_drafter_whole
    # As on a GPU, vLLM's head reads the weight itself, and no packed copy.
    embeddings.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: setattr(layer, "cpu_linear", F.linear)
    rebind(topk_topp_sampler.apply_top_k_top_p, top_k_in_pytorch)
    if "step" in os.environ["TILESTEP_VLLM"]:  # Our PyTorch code branches on values, which a tape cannot follow.
        head.screened_logits = lambda *arguments, backend: screened_logits(*arguments, backend="triton")
    steady.SteadySteps.sample, drafts.Drafts.propose = sample_from_one_buffer, draft_from_one_buffer
if os.environ.get("TAPE_FAULT") == "stale":
    replays.HostBuffers.addresses = lambda self: ()


class Taping:
    """vLLM imports this file for the class, in each worker and before it loads the model."""

    def flip_the_head(self):
        """As a trainer may, it writes to the tensor and tells nobody."""
        (head,) = (each for name, each in self.model_runner.model.named_modules() if name.endswith("lm_head"))
        head.weight.data.copy_(head.weight.flip(0))
