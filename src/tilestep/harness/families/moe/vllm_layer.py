"""vLLM's own MoE layer, loaded with our weights as from a checkpoint. It picks its kernels as it would in a server."""

import atexit
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tilestep.formats.export import export_config, export_matrix
from tilestep.formats.nibbles import join_nibbles, unpack
from tilestep.harness.cases import Arguments
from tilestep.integrations.common.patches import find
from tilestep.moe.router.router import Rule
from tilestep.moe.weights import PROJECTIONS, ExpertWeights

MODULE = "vllm.model_executor.layers.fused_moe.layer"
_LAYERS = "vllm.model_executor.layers"
_NAMES = {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}


def takes(weights: ExpertWeights, activation: str) -> bool:
    """Return whether vLLM can load these experts: compressed-tensors' or ModelOpt's SwiGLU ones, or gpt-oss's."""
    if weights.format == "mxfp4":
        return activation == "swigluoai" and weights.interleaved and weights._layout.biased
    plain = weights.gated and activation == "silu" and not (weights.interleaved or weights._layout.biased)
    return plain and weights.format in ("float", "int8", "fp8", "fp8_block", "int4", "nvfp4")


def bind_experts(given: Arguments) -> Callable[[], Tensor]:
    """Bind vLLM's experts. A kernel that routes for itself, as gpt-oss's does, gets logits for the same routes."""
    x, ids, factors, weights = given["x"], given["topk_ids"], given["topk_weights"], given["weights"]
    config, runner = _build(weights, x.dtype, Rule(ids.shape[1], "softmax", True, 1, 1, 1.0))
    if not runner.routed_experts.quant_method.is_monolithic and runner.moe_config.hidden_dim == x.shape[1]:
        return _in_step(config, x, lambda: runner.routed_experts.forward_modular(x, factors, ids))
    logits = x.new_full((len(x), weights.num_experts), -100).scatter_(1, ids.long(), factors.log().to(x.dtype))
    return _in_step(config, x, lambda: runner(x, logits))


def bind_block(given: Arguments) -> Callable[[], Tensor]:
    """The router, the shared expert on its second stream, and the routed ones. Calls share the first two's weights."""
    x, router, gate = given["x"], given["router"], given.get("shared_gate")
    shared = given.get("shared")
    kind = None if shared is None else (shared._format, shared.intermediate_size, gate is not None)
    config, runner = _build(given["weights"], x.dtype, router._rule, (router.correction_bias is not None, kind))
    if not hasattr(runner, "loaded"):
        runner.loaded = True
        with _building(config, x):
            runner.gate.weight.data.copy_(router.weight)
            if router.correction_bias is not None:
                runner.router.e_score_correction_bias.data.copy_(router.correction_bias)
            if shared is not None:
                _load_shared(runner.shared_experts._layer, shared, gate)
    return _in_step(config, x, lambda: runner(x, x))


def _in_step(config: Any, x: Tensor, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    with find("vllm.forward_context:set_forward_context")(None, config, num_tokens=len(x)):
        context = find("vllm.forward_context:get_forward_context")()
    override = find("vllm.forward_context:override_forward_context")

    def call() -> Tensor:
        context.moe_layer_index = 0
        with override(context):
            return run()

    return call


@contextmanager
def _building(config: Any, like: Tensor) -> Iterator[None]:
    with find("vllm.config:set_current_vllm_config")(config), like.device, torch.no_grad():
        _join_one_rank(like.device)
        with find("vllm.utils.torch_utils:set_default_torch_dtype")(like.dtype):
            yield


@cache
def _join_one_rank(device: torch.device) -> None:
    if not (distributed := find("vllm.distributed")).model_parallel_is_initialized():
        folder = tempfile.TemporaryDirectory()
        atexit.register(folder.cleanup)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        distributed.init_distributed_environment(1, 0, f"file://{folder.name}/store", device.index or 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        find("vllm.v1.worker.workspace:init_workspace_manager")(device)


@lru_cache(maxsize=2)
def _build(weights: ExpertWeights, dtype: torch.dtype, rule: Rule, block: Any = None) -> tuple[Any, Any]:
    config, options = find("vllm.config:VllmConfig")(), {}
    config.scheduler_config.max_num_batched_tokens = 8192
    config.compilation_config.custom_ops = ["all"]
    if weights.format == "mxfp4":
        experts = find("vllm.model_executor.models.gpt_oss:GptOssRoutedExperts")
        options = {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": experts}
    with _building(config, torch.empty(0, dtype=dtype, device=weights.device)):
        if block is not None:
            options |= _block_options(config, weights, rule, *block)
        runner = find(f"{MODULE}:FusedMoEFactory")(
            weights.num_experts, rule.top_k, weights.hidden_size, weights.intermediate_size, params_dtype=dtype,
            quant_config=_quant_config(weights._format), prefix="model.layers.0.mlp.experts", **options,
        )  # fmt: skip
        _load_routed(runner.routed_experts, weights)
    return config, runner


def _block_options(config: Any, weights: ExpertWeights, rule: Rule, corrected: bool, shared: Any) -> dict[str, Any]:
    hidden, experts = weights.hidden_size, weights.num_experts
    options = {
        "gate": find(f"{_LAYERS}.fused_moe.router.gate_linear:GateLinear")(hidden, experts),
        "renormalize": rule.renormalize,
        "scoring_func": rule.scoring,
        "routed_scaling_factor": rule.scale,
        "e_score_correction_bias": torch.empty(experts, dtype=torch.float32) if corrected else None,
    }
    if rule.num_groups > 1:
        options |= {"use_grouped_topk": True, "num_expert_group": rule.num_groups, "topk_group": rule.topk_groups}
    if shared is not None:
        format, width, gated = shared
        gate = find(f"{_LAYERS}.linear:ReplicatedLinear")(hidden, 1, bias=False) if gated else None
        # vLLM's FP8 linear layers ask for the model's dtype and family.
        config.model_config = SimpleNamespace(dtype=torch.get_default_dtype(), hf_text_config=None)
        options["shared_experts"] = find("vllm.model_executor.models.qwen3_moe:Qwen3MoeMLP")(
            hidden, width, "silu", _quant_config(format), reduce_results=False, expert_gate=gate, prefix="shared"
        )
        config.model_config = None
    return options


def _quant_config(format: Any) -> Any:
    if format.name == "float":
        return None
    readers = find(f"{_LAYERS}.quantization:get_quantization_config")
    if format.name == "mxfp4":
        return readers("gpt_oss_mxfp4").from_config({"quant_method": "mxfp4"})
    if format.name == "nvfp4":
        return readers("modelopt_fp4").from_config(
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
        )
    return readers("compressed-tensors").from_config(export_config(format, ["Linear", "re:.*experts.*"]))


def _tensors(weights: ExpertWeights, projection: str, expert: int) -> list[dict[str, Tensor]]:
    parts, matrix = weights._expert(projection, expert), weights._matrix(projection)
    if weights.format == "float":
        return [{"weight": half} for half in matrix.halves(parts[0])]
    if weights.format == "nvfp4":
        return [_modelopt_tensors(matrix.k, *half) for half in zip(*map(matrix.halves, parts), strict=True)]
    return export_matrix(weights._format, parts, matrix)


def _modelopt_tensors(k: int, words: Tensor, scales: Tensor, second_scales: Tensor) -> dict[str, Tensor]:
    codes, one = join_nibbles(unpack(words, k)), second_scales.new_ones(())
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": second_scales[0], "input_scale": one}


def _load_routed(layer: Any, weights: ExpertWeights) -> None:
    for expert in range(weights.num_experts):
        for projection in PROJECTIONS:
            if weights.format == "mxfp4":
                _load_gpt_oss(layer, weights, projection, expert)
                continue
            named = zip(_NAMES[projection], _tensors(weights, projection, expert), strict=True)
            list(layer.load_weights((f"{expert}.{name}.{part}", each[part]) for name, each in named for part in each))
    layer.quant_method.process_weights_after_loading(layer)


def _load_gpt_oss(layer: Any, weights: ExpertWeights, projection: str, expert: int) -> None:
    (words, scales), bias = weights._expert(projection, expert), getattr(weights, f"{projection}_bias")[expert]
    blocks = join_nibbles(unpack(words, weights._matrix(projection).k)).unflatten(1, (-1, 16))
    for part, tensor in {"weight": blocks, "weight_scale": scales, "bias": bias}.items():
        name = f"{projection}_{part}"
        layer.weight_loader(getattr(layer, name), tensor, name, f"gpt_oss_{projection}", expert)


def _load_shared(mlp: Any, weights: ExpertWeights, gate: Tensor | None) -> None:
    for linear, projection in ((mlp.gate_up_proj, "w13"), (mlp.down_proj, "w2")):
        for shard, tensors in enumerate(_tensors(weights, projection, 0)):
            for name, tensor in tensors.items():
                parameter = getattr(linear, name)
                parameter.weight_loader(parameter, tensor, *[shard] * (projection == "w13"))
        linear.quant_method.process_weights_after_loading(linear)
    if gate is not None:
        mlp.expert_gate.weight.data.copy_(gate)
        mlp.expert_gate.quant_method.process_weights_after_loading(mlp.expert_gate)
