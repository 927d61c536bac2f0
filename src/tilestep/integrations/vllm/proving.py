"""Proving each kind of layer that we take beside vLLM's own code, while a worker loads its model.

Experts are judged just before vLLM would lay them out for its kernel, since we repack some in the same memory. Other
layers are judged once all is loaded. No cache exists yet, nothing is compiled or captured, and memory is not profiled.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tilestep.integrations.common.comparison import objection
from tilestep.integrations.common.contest import Contest
from tilestep.integrations.common.rehearsal import rehearsal
from tilestep.integrations.vllm import sizes, symbols
from tilestep.integrations.vllm.counting import logger
from tilestep.integrations.vllm.settings import Settings

Entrant = Callable[[Any], Contest]  # It takes one of vLLM's layers.

handed_back: set[str] = set()  # The kinds that this process has left to vLLM. They change what torch.compile traces.
_current: list["Prover"] = []


class Prover:
    """One load's verdicts. A layer that is loaded again later keeps the side that it has."""

    def __init__(self, engine: Any, device: torch.device, settings: Settings) -> None:
        self._engine, self._device, self._settings = engine, device, settings
        self._refusals: dict[str, str | None] = {}
        self._seconds = 0.0
        self.entered: dict[Entrant, list[Any]] = defaultdict(list)

    def settle(self, entrant: Entrant, layers: Sequence[Any]) -> None:
        """Judge layers that are loaded. Every rank must call this, even one that has no such layer."""
        # A rank that joins an elastic engine loads alone.
        group = symbols.TP_GROUP if self._engine.parallel_config.enable_elastic_ep else symbols.WORLD_GROUP
        contests = list(map(entrant, layers))
        here = [contest for contest, layer in zip(contests, layers, strict=True) if self._is_on_the_device(layer)]
        with symbols.SET_CONFIG.get()(self._engine):
            self._judge(here, group.get()())
            self._apply(contests)

    def settle_experts(self, contest: Contest) -> None:
        """The ranks of a pipeline stage load the same experts in the same order."""
        if contest.title not in self._refusals:
            self._judge([contest], symbols.EP_GROUP.get()())
        self._apply([contest])

    def report(self) -> None:
        if self._refusals:
            logger.info("tilestep's self-check took %.1f s for %d kinds of layer", self._seconds, len(self._refusals))

    def _is_on_the_device(self, layer: Any) -> bool:
        """A layer that is offloaded gets its weights only in the model's own forward pass."""
        return all(weight.device.type == self._device.type for weight in layer.parameters())

    def _judge(self, contests: Sequence[Contest], group: Any) -> None:
        """The sides never wait for another rank, so one that fails cannot hang the others."""
        own: dict[str, str | None] = {}
        start = time.perf_counter()
        for contest in contests:
            if contest.title not in own:
                # vLLM compiles some small steps of a layer one by one, which would take seconds at every start.
                with self._stage(), torch.compiler.set_stance("force_eager"):
                    own[contest.title] = objection(contest, sizes.checked(self._engine), "vLLM", logger)
        self._seconds += time.perf_counter() - start
        every = _gather(own, group)
        for title in dict.fromkeys(title for each in every for title in each):
            self._refusals[title] = refusal = next(filter(None, (each.get(title) for each in every)), None)
            if refusal:
                logger.warning("tilestep leaves %s to vLLM: %s", title, refusal)
                handed_back.add(title)

    def _apply(self, contests: Sequence[Contest]) -> None:
        for contest in contests:
            if refusal := self._refusals.get(contest.title):
                contest.hand_back(refusal)

    @contextmanager
    def _stage(self) -> Iterator[None]:
        """What a step of vLLM's would find. Its random streams and its workspace are left as they were."""
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([self._device] if self._device.type == "cuda" else []))
            stack.enter_context(step_context())
            stack.enter_context(torch.inference_mode())
            stack.enter_context(rehearsal())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            workspaces = symbols.WORKSPACE_MANAGER.module()
            if (real := workspaces._manager) is not None:  # In sleep mode, it would allocate from a pool of its own.
                stack.callback(setattr, workspaces, "_manager", real)
                workspaces._manager = type(real)(self._device, real._num_ubatches, real._num_lanes)
            yield


def _gather(own: Any, group: Any) -> list[Any]:
    every = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(every, own, group=group.cpu_group)
    return every


def step_context(layers: dict[str, Any] | None = None, metadata: Any = None, **fields: Any) -> Any:
    """A context manager under which vLLM's layers can run. Unlike vLLM's own, it asks no other rank for its tokens."""
    layers = layers or symbols.CURRENT_CONFIG.get()().compilation_config.static_forward_context
    return symbols.OVERRIDE_CONTEXT.get()(symbols.CONTEXT_CLASS.get()(layers, metadata, {}, **fields))


@contextmanager
def loading(worker: Any, settings: Settings) -> Iterator[Prover | None]:
    """Load a worker's model under this. It gives None if the user wants nothing proved."""
    if not settings.self_check:
        yield None
        return
    _current.append(Prover(worker.vllm_config, torch.device(worker.device or "cpu"), settings))
    try:
        yield _current[-1]
    finally:
        _current.pop()


def enter(entrant: Entrant, layer: Any) -> None:
    """Note a layer that we take, to be judged when the model is loaded."""
    if _current:
        _current[-1].entered[entrant].append(layer)


def settle_experts(entrant: Entrant, layer: Any) -> None:
    if _current:
        _current[-1].settle_experts(entrant(layer))
