"""What `serve-bench` adds to vLLM's workers, on both sides alike, through `--worker-extension-cls`."""

import importlib.metadata
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.core.sched.scheduler import Scheduler

from tilestep._core.version import __version__
from tilestep.harness.measure.machine import Machine
from tilestep.harness.serving.busy_time import summarise
from tilestep.harness.serving.random_weights import redraw
from tilestep.harness.serving.step_watchers import HostTimer, RouteWatcher, commonest_step
from tilestep.integrations.vllm import counts

_PACKAGES = ("torch", "triton", "python")


@register_model_loader("dummy")
class RandomModelLoader(DummyModelLoader):  # type: ignore[misc]
    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        # A norm is built as the identity, whether that is a weight of 1 or of 0.
        modules = [module for module in model.modules() if "Norm" in type(module).__name__]
        norms = [(weight, weight.clone()) for module in modules for weight in module.parameters(recurse=False)]
        super().load_weights(model, model_config)
        for weight, identity in norms:
            weight.copy_(identity)
        redraw(model, model_config.get_total_num_hidden_layers())


class Probe:
    """The worker extension. vLLM mixes it into its worker, and `/collective_rpc` calls these methods by name."""

    device: torch.device
    model_config: Any
    model_runner: Any
    speculative_config: Any
    execute_model: Any

    def tilestep_describe(self) -> dict[str, Any]:
        config, device = self.model_config, torch.device(self.device or "cpu")
        machine, speculation = Machine(device, "", ""), self.speculative_config
        versions = {name: str(value) for name, value in machine.describe().items() if name in _PACKAGES}
        return {
            "machine": {"device": machine.name, "vllm": importlib.metadata.version("vllm"), **versions},
            "tilestep": __version__,
            "has_card": device.type == "cuda",
            "has_replay_ssm": device.type == "cuda" and config.supports_replayssm,
            "accepts_any_draft": bool(speculation and speculation.rejection_sample_method == "synthetic"),
            "drafts": speculation.num_speculative_tokens if speculation else 0,
            "vocabulary": config.get_vocab_size(),
            "max_model_len": config.max_model_len,
            "tokenizer": [
                *("--tokenizer", config.tokenizer, "--tokenizer-mode", config.tokenizer_mode),
                *["--trust-remote-code"] * config.trust_remote_code,
            ],
        }

    def tilestep_parts(self) -> dict[str, Any]:
        return counts()

    def tilestep_start_timing(self) -> None:
        self._tilestep_timer = HostTimer(self, Scheduler)

    def tilestep_stop_timing(self) -> dict[str, float | None]:
        with vars(self).pop("_tilestep_timer") as timer:
            return {"step_ms": timer.median_ms()}

    def tilestep_start_routes(self) -> dict[str, int]:
        """Start watching the target model's routers. A drafter is a model of its own, and is left out."""
        runner = self.model_runner
        routers = [layer.router for layer in runner.get_model().modules() if isinstance(layer, MoERunner)]
        if routers:
            self._tilestep_routes = RouteWatcher(routers, getattr(runner, "cudagraph_manager", None))
        return {"layers": len(routers)}

    def tilestep_stop_routes(self) -> dict[str, Any]:
        with vars(self).pop("_tilestep_routes") as watcher:
            return commonest_step(watcher.calls)

    def tilestep_start_profile(self) -> None:
        execute = self.execute_model

        def mark_and_execute(step: Any) -> Any:
            if step.total_num_scheduled_tokens:
                torch.cuda._sleep(0)
            return execute(step)

        torch.cuda.synchronize()
        self.execute_model = mark_and_execute
        self._tilestep_profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._tilestep_profile.start()

    def tilestep_stop_profile(self) -> dict[str, Any]:
        torch.cuda.synchronize()
        del self.execute_model
        profile: Any = vars(self).pop("_tilestep_profile")
        profile.stop()
        # The raw events, since `profile.events()` takes many seconds to build a tree of a few decode steps.
        events = profile.profiler.kineto_results.events()
        on_card = [event for event in events if event.device_type().name == "CUDA"]
        return summarise((e.start_ns(), e.duration_ns(), e.name()) for e in on_card if not e.is_user_annotation())
