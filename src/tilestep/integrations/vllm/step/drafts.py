"""A steady step's drafts. The drafter has graphs of its own, and ours stand for all that it launches around them."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.vllm.step.replays import Replays


class Drafts:
    """Replays the drafter's `propose` for the batches of one template."""

    def __init__(self, runner: Any, replays: Replays, template: Any) -> None:
        self._runner, self._replays = runner, replays
        # How many tokens of each request were sampled and rejected. vLLM's own sampler returns new tensors each time.
        # As rows of one tensor they would not be aligned, and Triton would compile the drafter's kernels again.
        self._counts = [template.seq_lens.new_empty(template.num_reqs) for _ in range(2)]

    def propose(
        self, stock: Callable[..., Tensor], batch: Any, metadata: Any, slots: Any, hidden: Tensor, others: Any,
        sampled: Tensor, rejected: Tensor, *states: Tensor, **keywords: Any,
    ) -> Tensor:  # fmt: skip
        """It takes the arguments of `stock`, and raises Unsupported if a graph cannot stand for that."""
        torch._foreach_copy_(self._counts, [sampled, rejected])
        addresses = tuple([tensor.data_ptr() for tensor in (hidden, *states)])
        key = self, addresses, keywords["num_speculative_tokens"]

        def by_vllm() -> Tensor:
            return stock(batch, metadata, slots, hidden, others, *self._counts, *states, **keywords)

        def again() -> list[Tensor]:
            self.restore_slots(batch)
            return [by_vllm()]

        tokens = self._replays.run(key, partial(self._around_its_graphs, by_vllm))
        self._replays.check(key, lambda: [tokens], again)
        return tokens

    def restore_slots(self, batch: Any) -> None:
        """Call this before drafting for a step again, since all drafts but the first overwrite its slots."""
        self._runner.prepare_attn(copy(batch))

    def _around_its_graphs(self, propose: Callable[[], Tensor]) -> Tensor:
        drafter = self._runner.speculator
        with Patches() as patches:
            refuse_eager_drafts(drafter, patches)
            for graphs in filter(None, (drafter.prefill_cudagraph_manager, drafter.decode_cudagraph_manager)):
                patches.set(graphs, "run_fullgraph", partial(self._insert, graphs.run_fullgraph))
            return propose()

    def _insert(self, run: Callable[[Any], object], graph: Any) -> None:
        self._replays.insert(partial(run, graph))


def refuse_eager_drafts(drafter: Any, patches: Patches) -> None:
    """Outside a full graph, the drafter's attention is planned from the requests' lengths."""

    def refuse(*given: Any, **named: Any) -> NoReturn:
        raise Unsupported("the drafter has no full graph for this batch")

    patches.set(drafter, "_run_model", refuse)
