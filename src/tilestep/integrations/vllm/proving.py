"""Proving each kind of layer that we take beside vLLM's own code, while a worker loads: is it right, and faster?

Experts are judged just before vLLM would lay them out for its kernel, since we repack some in the same memory. Other
layers are judged once all is loaded. No cache exists yet, nothing is compiled or captured, and memory is not profiled.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

import torch

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.comparison import objection
from tilestep.integrations.common.contest import Contest, Limit
from tilestep.integrations.common.rehearsal import rehearsal
from tilestep.integrations.common.timings import least_favourable
from tilestep.integrations.vllm import describe, sizes, symbols
from tilestep.integrations.vllm.calibration import Calibration
from tilestep.integrations.vllm.counting import logger
from tilestep.integrations.vllm.settings import Settings

Entrant = Callable[[Any], Contest]  # It takes one of vLLM's layers.
Kinds = Mapping[str, Sequence[Contest]]  # By their titles.
Finding = TypeVar("Finding")

handed_back: set[str] = set()  # The kinds that this process has left to vLLM. They change what torch.compile traces.
_current: list["Prover"] = []


class Prover:
    """One load's verdicts. A layer that is loaded again later keeps the side that it has."""

    def __init__(self, worker: Any, settings: Settings) -> None:
        self._engine, self._device = worker.vllm_config, torch.device(worker.device or "cpu")
        self._checks, self._policy = settings.self_check, describe.policy("", settings)
        with suppress(Unsupported):  # If our kernels cannot run on this device, each layer says so.
            self._policy = describe.policy("", settings, self._device)
        self._calibration = None
        if self._policy.wants_races:
            self._calibration = Calibration(self._engine, self._device, self._policy, settings, worker.rank == 0)
        self._refusals: dict[str, str | None] = {}
        self._limits: dict[str, Limit] = {}
        self._seconds = 0.0
        self.entered: dict[Entrant, list[Any]] = defaultdict(list)

    def settle(self, entrant: Entrant, layers: Sequence[Any]) -> None:
        """Judge layers that are loaded. Every rank must call this, even one that has no such layer."""
        # A rank that joins an elastic engine loads alone.
        group = symbols.TP_GROUP if self._engine.parallel_config.enable_elastic_ep else symbols.WORLD_GROUP
        contests, kinds = list(map(entrant, layers)), defaultdict(list)
        for contest, layer in zip(contests, layers, strict=True):
            # A layer that is offloaded gets its weights only in the model's own forward pass.
            if all(weight.device.type == self._device.type for weight in layer.parameters()):
                kinds[contest.title].append(contest)
        with symbols.SET_CONFIG.get()(self._engine):
            self._judge(kinds, group.get()())
            self._apply(contests)

    def settle_experts(self, contest: Contest) -> None:
        """The ranks of a pipeline stage load the same experts in the same order."""
        if contest.title not in self._refusals:
            self._judge({contest.title: [contest]}, symbols.EP_GROUP.get()())
        self._apply([contest])

    def report(self) -> None:
        if self._refusals and self._checks:
            logger.info("tilestep's self-check took %.1f s for %d kinds of layer", self._seconds, len(self._refusals))
        if self._refusals and self._calibration:
            self._calibration.report()

    def _judge(self, kinds: Kinds, group: Any) -> None:
        """The sides never wait for another rank, so one that fails cannot hang the others."""
        self._refusals.update(dict.fromkeys(kinds))
        if self._checks:
            self._check(kinds, group)
        if self._calibration:
            right = {title: contests for title, contests in kinds.items() if not self._refusals[title]}
            self._race(self._calibration, right, group)

    def _check(self, kinds: Kinds, group: Any) -> None:
        start, steps = time.perf_counter(), sizes.checked(self._engine)
        # vLLM compiles some small steps of a layer one by one, which would take seconds at every start.
        with _stage(self._device), torch.compiler.set_stance("force_eager"):
            own = {title: objection(contests[0], steps, "vLLM", logger) for title, contests in kinds.items()}
        self._seconds += time.perf_counter() - start
        for title, refusals in _gather(own, group).items():
            self._refuse(title, refusals[0], logging.WARNING)

    def _race(self, calibration: Calibration, kinds: Kinds, group: Any) -> None:
        with _stage(self._device):
            own = {title: calibration.timings(contests) for title, contests in kinds.items()}
        for title, ranks in _gather(own, group).items():
            calibration.keep(title, timings := least_favourable(ranks))
            logger.info("tilestep's time over vLLM's for %s, by tokens: %s", title, timings)
            if loss := self._policy.layer_loss(timings):
                self._refuse(title, loss, logging.INFO)
            elif any(self._policy.step_loss(timings, lap.tokens, lap.is_prefill) for lap in timings.laps):
                self._limits[title] = cache(partial(self._policy.step_loss, timings))

    def _refuse(self, title: str, reason: str, level: int) -> None:
        logger.log(level, "tilestep leaves %s to vLLM: %s", title, reason)
        self._refusals[title] = reason
        handed_back.add(title)

    def _apply(self, contests: Sequence[Contest]) -> None:
        for contest in contests:
            if refusal := self._refusals.get(contest.title):
                contest.hand_back(refusal)
            elif limit := self._limits.get(contest.title):
                contest.restrict(limit)


@contextmanager
def _stage(device: torch.device) -> Iterator[None]:
    """What a step of vLLM's would find. Its random streams and its workspace are left as they were."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(step_context())
        stack.enter_context(torch.inference_mode())
        stack.enter_context(rehearsal())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        workspaces = symbols.WORKSPACE_MANAGER.module()
        if (real := workspaces._manager) is not None:  # In sleep mode, it would allocate from a pool of its own.
            stack.callback(setattr, workspaces, "_manager", real)
            workspaces._manager = type(real)(device, real._num_ubatches, real._num_lanes)
        yield


def objection_to_prefill(worker: Any, contest: Contest) -> str | None:
    """Check one large step of a layer that keeps no states, on this rank alone."""
    steps, device = sizes.checked(worker.vllm_config)[-1:], torch.device(worker.device or "cpu")
    with symbols.SET_CONFIG.get()(worker.vllm_config), _stage(device), torch.compiler.set_stance("force_eager"):
        return objection(contest, steps, "vLLM", logger)


def _gather(own: Mapping[str, Finding | None], group: Any) -> dict[str, list[Finding]]:
    """For each kind about which any rank has found something, those findings in the order of the ranks."""
    every, findings = [own] * group.world_size, defaultdict(list)
    if group.world_size > 1:
        torch.distributed.all_gather_object(every, own, group=group.cpu_group)
    for title, finding in (item for rank in every for item in rank.items()):
        if finding is not None:
            findings[title].append(finding)
    return findings


def step_context(layers: dict[str, Any] | None = None, metadata: Any = None, **fields: Any) -> Any:
    """A context manager under which vLLM's layers can run. Unlike vLLM's own, it asks no other rank for its tokens."""
    layers = layers or symbols.CURRENT_CONFIG.get()().compilation_config.static_forward_context
    return symbols.OVERRIDE_CONTEXT.get()(symbols.CONTEXT_CLASS.get()(layers, metadata, {}, **fields))


@contextmanager
def loading(worker: Any, settings: Settings) -> Iterator[Prover]:
    """Load a worker's model under this."""
    _current.append(Prover(worker, settings))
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
