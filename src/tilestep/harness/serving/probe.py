"""What `serve-bench` adds to vLLM's workers, on both sides alike, through `--worker-extension-cls`."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.core.sched.scheduler import Scheduler

from tilestep.harness.serving.random_weights import norm_weights, redraw
from tilestep.harness.serving.step_watchers import HostTimer, RouteWatcher, StepProfile, commonest_step
from tilestep.harness.serving.worker import describe_worker
from tilestep.integrations.common.self_check import preserved
from tilestep.integrations.vllm import counts


@register_model_loader("dummy")
class RandomModelLoader(DummyModelLoader):  # type: ignore[misc]
    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        with preserved(norm_weights(model)):
            super().load_weights(model, model_config)
        redraw(model, model_config.get_total_num_hidden_layers())


class Probe:
    """The worker extension. vLLM mixes it into its worker, and `/collective_rpc` calls these methods by name."""

    device: torch.device
    model_config: Any
    model_runner: Any
    speculative_config: Any

    def tilestep_describe(self) -> dict[str, Any]:
        config, device = self.model_config, torch.device(self.device or "cpu")
        speculation = self.speculative_config
        return {
            **describe_worker("vllm", device),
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
        self._tilestep_timer = HostTimer(
            (Scheduler, "schedule"), (Scheduler, "update_from_output"), (self, "execute_model"), (self, "sample_tokens")
        )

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
        self._tilestep_profile = StepProfile(self, "execute_model", lambda step: step.total_num_scheduled_tokens)

    def tilestep_stop_profile(self) -> dict[str, Any]:
        return vars(self).pop("_tilestep_profile").stop()
