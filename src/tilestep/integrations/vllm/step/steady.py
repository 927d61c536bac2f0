"""A step is steady if it decodes the requests of the step before it again, with any drafts, in a full graph.

The host then has nothing new to tell the card. So vLLM's own launches before the model, in sampling, after it and in
drafting are each captured once for a batch size, and replayed. Any other step is vLLM's, and leaves the buffers as we
need them.
"""

from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.policy import MAX_REPLAYED_REQUESTS
from tilestep.integrations.vllm import sampling, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.step import inputs
from tilestep.integrations.vllm.step.drafts import Drafts
from tilestep.integrations.vllm.step.replays import HostBuffers, Replays

INPUTS, SAMPLES, DRAFTS = "step_inputs", "step_samples", "step_drafts"


@dataclass
class _Run:
    """Consecutive decode steps of the same requests, of which the first was vLLM's."""

    first: Any  # Its `InputBatch`.
    graph: Any  # vLLM's description of the model's graph.
    template: Any = None  # From the second step on, the `InputBatch` whose tensors our graphs use.
    sampling: tuple[Any, ...] | None = None  # The host's choices in sampling, if a graph can stand for that.

    def goes_on(self, requests: Any, graph: Any) -> bool:
        same_rows = requests.idx_mapping_np.tobytes() == self.first.idx_mapping_np.tobytes()
        return same_rows and requests.req_ids == self.first.req_ids and graph == self.graph


def has_full_graph(graph: Any) -> bool:
    return graph.cg_mode is symbols.FULL_GRAPH.get()


def _tokens_of(output: Any) -> list[Tensor]:
    """What lies after a request's last accepted token is never written."""
    tokens, counts = output.sampled_token_ids, output.num_sampled
    return [counts, tokens.where(torch.arange(tokens.shape[1], device=tokens.device) < counts[:, None], -1)]


class SteadySteps:
    """One runner's steady steps. Each method takes the runner and its own method, to which it can leave the call."""

    def __init__(self, device: torch.device, checks: bool) -> None:
        self._device, self._checks, self._has_failed = device, checks, False
        self.forget_graphs()

    def forget_graphs(self) -> None:
        """Call this when the runner may have replaced any of its tensors."""
        self._replays: Any = None
        self._heads: list[Any] = []
        self._templates: dict[tuple[int, Any], Any] = {}
        self._drafts: dict[int, Drafts | None] = {}  # By the id of their template. None if they were handed back.
        self.interrupt()

    def interrupt(self) -> None:
        """Call this when the runner's input buffers have been put to another use."""
        self._run: _Run | None = None
        self._prepared: tuple[Any, inputs.Prepared] | None = None
        self._sampled: tuple[Any, Any] | None = None  # The key and the result of this step's graph for sampling.

    def prepared(self, batch: Any) -> inputs.Prepared | None:
        """The batch's metadata, if a graph has prepared it."""
        return self._prepared[1] if self._prepared and self._prepared[0] is batch else None

    def prepare_inputs(self, runner: Any, stock: Any, scheduled: Any, requests: Any, graph: Any, loras: int) -> Any:
        run, is_small = self._run, len(requests.req_ids) <= MAX_REPLAYED_REQUESTS
        self.interrupt()
        by_vllm = partial(stock, runner, scheduled, requests, graph, loras)
        if self._has_failed or not (is_small and has_full_graph(graph) and inputs.is_decode(runner, requests)):
            return by_vllm()
        if run is None or not run.goes_on(requests, graph):
            self._run = _Run(batch := by_vllm(), graph)
            return batch
        try:
            batch = self._replay_inputs(runner, run, scheduled, requests, by_vllm)
        except Unsupported as reason:
            self._give_up(INPUTS, reason)
            return by_vllm()
        self._run = run
        tally.serve(INPUTS)
        return batch

    def _replay_inputs(self, runner: Any, run: _Run, scheduled: Any, requests: Any, by_vllm: Any) -> Any:
        if run.template is None:
            self._begin(runner, run)
        batch, mode = inputs.next_batch(runner, run.template, scheduled, requests), run.graph.cg_mode
        key = INPUTS, id(run.template), self._input_buffers.addresses()
        prepared = self._replays.run(key, partial(inputs.prepare_any_length, runner, batch, mode))

        def again() -> Any:
            return inputs.read_by_the_model(own := by_vllm(), inputs.prepare_attention(runner, own, mode, False))

        self._replays.check(key, partial(inputs.read_by_the_model, batch, prepared), again)
        inputs.announce_step(runner, batch)
        self._prepared = batch, prepared
        return batch

    def _begin(self, runner: Any, run: _Run) -> None:
        if self._replays is None:
            self._replays, states = Replays(self._device, self._checks), runner.req_states
            self._input_buffers = HostBuffers(states, runner.block_tables, runner.model_state.rope_state)
            self._sampling_buffers = HostBuffers(states, runner.sampler.sampling_states)
            kind = symbols.EMBEDDING.get()
            self._heads = [
                each for each in runner.model.modules() if isinstance(each, kind) and hasattr(each, "weight")
            ]
        first = run.first
        run.template = self._templates.setdefault((first.num_reqs, run.graph), first)
        inputs.adopt_rows(run.template, first)
        if runner.speculator is not None and id(run.template) not in self._drafts:
            self._drafts[id(run.template)] = Drafts(runner, self._replays, run.template)
        if sampling.is_plain(runner, first.idx_mapping_np):
            run.sampling = sampling.host_choices(runner, first.idx_mapping_np)

    def sample(self, runner: Any, stock: Any, hidden: Tensor, batch: Any, grammar: Any) -> Any:
        run, by_vllm = self._run, partial(stock, runner, hidden, batch, grammar)
        if run is None or run.sampling is None or grammar is not None or self.prepared(batch) is None:
            return by_vllm()
        weights = tuple([head.weight.data_ptr() for head in self._heads])
        key = SAMPLES, id(run.template), self._sampling_buffers.addresses(), hidden.data_ptr(), weights, run.sampling
        try:
            output, num_sampled, num_rejected = self._replays.run(key, by_vllm)
            self._replays.check(key, lambda: _tokens_of(output), lambda: _tokens_of(by_vllm()[0]))
        except Unsupported as reason:
            self._give_up(SAMPLES, reason)
            return by_vllm()
        self._sampled = key, output
        # Another stream copies these two to the host, perhaps while the next step's graphs reuse their memory.
        own = copy(output)
        own.sampled_token_ids, own.num_sampled = output.sampled_token_ids.clone(), num_sampled.clone()
        tally.serve(SAMPLES)
        return own, own.num_sampled, num_rejected

    def postprocess_sampled(self, runner: Any, stock: Any, *arguments: Any, **keywords: Any) -> None:
        sampled, self._sampled = self._sampled, None
        if sampled is not None and self._run is not None:
            (key, output), batch = sampled, self._run.template
            given = batch.idx_mapping, output.sampled_token_ids, output.num_sampled, output.num_rejected
            try:
                self._replays.run((key, "postprocess"), partial(stock, runner, *given, batch.query_start_loc))
                return
            except Unsupported as reason:
                self._give_up(SAMPLES, reason)
        stock(runner, *arguments, **keywords)

    def propose(self, stock: Any, input_batch: Any, *arguments: Any, **keywords: Any) -> Tensor:
        """`stock` is the drafter's bound method."""
        template = id(self._run.template) if self._run and self.prepared(input_batch) else 0
        if drafts := self._drafts.get(template):
            try:
                tokens = drafts.propose(stock, input_batch, *arguments, **keywords)
                tally.serve(DRAFTS)
                return tokens
            except Unsupported as reason:
                self._drafts[template] = None
                tally.hand_back(DRAFTS, str(reason))
                drafts.restore_slots(input_batch)
        return stock(input_batch, *arguments, **keywords)

    def _give_up(self, entry: str, reason: Unsupported) -> None:
        """The graphs are kept, since the card may still be running one."""
        self._has_failed = True
        self.interrupt()
        tally.hand_back(entry, str(reason))
