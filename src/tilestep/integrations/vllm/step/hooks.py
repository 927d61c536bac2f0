"""Sending a model runner's steps through `SteadySteps`, once it has loaded its model."""

import logging
from functools import cache, partial, wraps
from typing import Any

from tilestep.integrations.common.layers import StepLayer
from tilestep.integrations.common.patches import Patches, same_name_subclass
from tilestep.integrations.vllm import describe, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings
from tilestep.integrations.vllm.step import obstacles
from tilestep.integrations.vllm.step.steady import DRAFTS, INPUTS, SAMPLES, SteadySteps

RUNNERS = "step_runners"


def install(settings: Settings, patches: Patches) -> None:
    tally.watch(RUNNERS, INPUTS, SAMPLES, DRAFTS)


def take_over(worker: Any, settings: Settings) -> None:
    runner = worker.model_runner

    def take() -> None:
        describe.policy("step", settings).require(StepLayer(obstacle=obstacles.for_steps(runner)))
        runner._tilestep_steps = runner.model_state._tilestep_steps = SteadySteps(runner.device, settings.self_check)
        if (drafter := runner.speculator) is not None:
            drafter.propose = wraps(drafter.propose)(partial(runner._tilestep_steps.propose, drafter.propose))
        runner.__class__ = _runner_class(runner.__class__)
        runner.model_state.__class__ = _state_class(runner.model_state.__class__)

    tally.attempt(RUNNERS, take, logging.INFO)


def _through_steps(stock: Any, name: str) -> Any:
    own, ours = getattr(stock, name), getattr(SteadySteps, name)
    return wraps(own)(lambda self, *given, **named: ours(self._tilestep_steps, self, own, *given, **named))


def _unless_prepared(stock: Any, name: str, field: str | None) -> Any:
    """A method whose first argument is the batch. For one that a graph has prepared, it only returns the result."""
    own = getattr(stock, name)

    @wraps(own)
    def method(self: Any, input_batch: Any, *given: Any, **named: Any) -> Any:
        if (prepared := self._tilestep_steps.prepared(input_batch)) is None:
            return own(self, input_batch, *given, **named)
        return field and getattr(prepared, field)

    return method


def _forgetting(stock: Any, name: str) -> Any:
    """A method of the runner, after which our graphs may hold stale addresses."""
    own = getattr(stock, name)

    @wraps(own)
    def method(self: Any, *given: Any, **named: Any) -> Any:
        self._tilestep_steps.forget_graphs()
        return own(self, *given, **named)

    return method


@cache
def _runner_class(stock: Any) -> type:
    @wraps(stock.execute_model)
    def execute_model(
        self: Any,
        scheduler_output: Any,
        intermediate_tensors: Any = None,
        dummy_run: bool = False,
        *rest: Any,
        **named: Any,
    ) -> Any:
        if dummy_run:
            self._tilestep_steps.interrupt()
        return stock.execute_model(self, scheduler_output, intermediate_tensors, dummy_run, *rest, **named)

    methods = {name: _through_steps(stock, name) for name in ("prepare_inputs", "sample", "postprocess_sampled")}
    methods |= {name: _forgetting(stock, name) for name in symbols.RUNNER_RESETS.split()}
    methods["prepare_attn"] = _unless_prepared(stock, "prepare_attn", "tables_and_slots")
    return same_name_subclass(stock, {**methods, "execute_model": execute_model})


@cache
def _state_class(stock: Any) -> type:
    results = {"preprocess_state": None, "prepare_attn": "metadata", "prepare_inputs": "model_inputs"}
    return same_name_subclass(stock, {name: _unless_prepared(stock, name, field) for name, field in results.items()})
