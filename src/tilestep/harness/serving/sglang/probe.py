"""What `serve-bench` adds to SGLang's schedulers, on both sides alike.

SGLang has no route that calls a scheduler's method. So `/set_internal_state` names one of the probe's, and the next
`/server_info` brings its result.
"""

from functools import wraps
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_loader import loader

from tilestep.harness.serving.random_weights import norm_weights, redraw, vllm_fan_in
from tilestep.harness.serving.step_watchers import HostTimer, StepProfile
from tilestep.harness.serving.worker import describe_worker
from tilestep.integrations.common.self_check import preserved
from tilestep.integrations.sglang import counts


class Probe:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def tilestep_describe(self) -> dict[str, Any]:
        runner, serving = self._scheduler.tp_worker.model_runner, runtime_context.get_serving()
        config, device = runner.model_config, torch.empty(0, device=runner.device).device
        return {
            **describe_worker("sglang", device),
            "has_replay_ssm": device.type == "cuda" and hasattr(config.hf_text_config, "linear_num_value_heads"),
            "accepts_any_draft": envs.SGLANG_SIMULATE_ACC_LEN.get() > 0,
            "vocabulary": config.vocab_size,
            "max_model_len": config.context_len,
            "max_requests": self._scheduler.max_running_requests,
            "tokenizer": ["--tokenizer", serving.tokenizer_path],
        }

    def tilestep_parts(self) -> dict[str, Any]:
        return counts()

    def tilestep_start_timing(self) -> None:
        """Taking a step's results is left out, since SGLang waits for the card in the same call."""
        self._timer = HostTimer((self._scheduler, "get_next_batch_to_run"), (self._scheduler, "run_batch"))

    def tilestep_stop_timing(self) -> dict[str, float | None]:
        with self._timer as timer:
            return {"step_ms": timer.median_ms()}

    def tilestep_start_profile(self) -> None:
        """This method runs on the stream of the step's own kernels, and with drafts it is a whole round."""
        self._profile = StepProfile(self._scheduler.model_worker, "forward_batch_generation", lambda _: True)

    def tilestep_stop_profile(self) -> dict[str, Any]:
        return self._profile.stop()


def install() -> None:
    stock_set, stock_get = Scheduler.set_internal_state, Scheduler.get_internal_state
    stock_draw = loader.initialize_dummy_weights

    @wraps(stock_set)
    def set_internal_state(self: Any, request: Any) -> Any:
        name = next(iter(request.server_args), "")
        if not name.startswith("tilestep_"):
            return stock_set(self, request)
        self._tilestep_result = getattr(vars(self).setdefault("_tilestep_probe", Probe(self)), name)()
        return SetInternalStateReqOutput(updated=True)

    @wraps(stock_get)
    def get_internal_state(self: Any, request: Any) -> Any:
        output = stock_get(self, request)
        output.internal_state["tilestep"] = vars(self).pop("_tilestep_result", None)
        return output

    @torch.no_grad()
    def initialize_dummy_weights(model: Any) -> None:
        with preserved(norm_weights(model)):
            stock_draw(model)
        # A drafter's config counts only its own layers, and its embeddings must be as large as the target's.
        redraw(model, runtime_context.process_model_config().hf_text_config.num_hidden_layers, _fan_in)

    Scheduler.set_internal_state, Scheduler.get_internal_state = set_internal_state, get_internal_state
    loader.initialize_dummy_weights = initialize_dummy_weights


def _fan_in(module: Any, name: str) -> int | None:
    if name.startswith(("w13_", "w2_")):
        inner = module.intermediate_size_per_partition * module.moe_tp_size
        return module.hidden_size if name.startswith("w13_") else inner
    return getattr(module, "in_features", None) or vllm_fan_in(module, name)
