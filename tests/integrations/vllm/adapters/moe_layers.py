"""Building vLLM's MoE layer for a published checkpoint, loading it as a model does, and its result in float64."""

import copy
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from adapters.published import CHECKPOINTS, spread
from torch.nn import functional
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from tilestep.integrations.vllm import counts

DEVICE = torch.device(current_platform.device_type)
ON_CPU = DEVICE.type == "cpu"
BACKEND = "torch" if ON_CPU else ""  # On a CPU, float experts are served only if a back end is named.
EXPERTS, TOP_K = 3, 2
GATED, UNGATED = ("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj")
FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "relu2": lambda z: z.relu().square(),
}


def quant_config(kind, config=None):
    """vLLM's config for one of CHECKPOINTS, or for a variant of it."""
    config = copy.deepcopy(config or CHECKPOINTS[kind][1])
    if config is None:
        return None
    names = {"nvfp4": "modelopt_fp4", "mxfp4": "gpt_oss_mxfp4", "moe_wna16": "moe_wna16"}
    reader = get_quantization_config(names.get(kind.split()[0], config["quant_method"]))
    if not ON_CPU:
        return reader.from_config(config)
    with mock.patch.object(current_platform, "get_device_capability", lambda: DeviceCapability(9, 0)):
        return reader.from_config(config)  # moe_wna16 takes AWQ only on a recent card.


def build(engine, kind, hidden=256, intermediate=128, config=None, experts=EXPERTS, **options):
    engine.kernel_config.moe_backend = options.pop("moe_backend", "auto")
    prefix = f"model.layers.{len(engine.compilation_config.static_forward_context)}.mlp.experts"
    options = {"params_dtype": torch.bfloat16, "quant_config": quant_config(kind, config), "prefix": prefix, **options}
    if options.get("activation", "").endswith("_no_mul"):
        options["ckpt_names"] = (*UNGATED, None)
    # vLLM's description of a layer refuses ungated experts on a CPU.
    with mock.patch.object(moe_config, "current_platform", SimpleNamespace(is_cuda_alike=lambda: True)):
        return FusedMoEFactory(experts, TOP_K, hidden, intermediate, **options)


class Checkpoint(NamedTuple):
    """One layer's tensors, and for each projection the float64 stack of weights and of biases that they stand for."""

    tensors: dict
    weights: dict
    biases: dict

    def result(self, x, ids, factors, activation="silu"):
        def project(name, rows):
            return torch.einsum("tenk,tek->ten", self.weights[name][ids], rows) + self.biases[name][ids]

        ids, inputs = ids.cpu(), x.cpu().double()[:, None].expand(-1, ids.shape[1], -1)
        up = project("up_proj", inputs)
        if activation == "swigluoai":
            gate = project("gate_proj", inputs).clamp(max=7)
            hidden = gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
        elif activation.endswith("_no_mul"):
            hidden = FUNCTIONS[activation.removesuffix("_no_mul")](up)
        else:
            hidden = FUNCTIONS[activation](project("gate_proj", inputs)) * up
        return (project("down_proj", hidden) * factors.cpu()[..., None]).sum(1)


def written(kind, hidden=256, intermediate=128, names=GATED, biased=False, gain=1, experts=EXPERTS):
    tensors, weights, biases = {}, {}, {}
    with torch.device("cpu"):
        for name in names:
            n, k = (hidden, intermediate) if name == "down_proj" else (intermediate, hidden)
            weights[name] = torch.empty(experts, n, k, dtype=torch.float64)
            biases[name] = torch.randn(experts, n).mul(biased / 2).bfloat16().double()
            for expert in range(experts):
                # Each block of 16 x 16 has a size of its own, so that a misplaced scale shows.
                sizes = spread(torch.rand(n // 16, k // 16).mul(4).exp2(), 16, 16) * (0.5 + torch.rand(()))
                stored, weights[name][expert] = CHECKPOINTS[kind][0](torch.randn(n, k) * sizes * gain / 8 / k**0.5)
                stored |= {"bias": biases[name][expert].bfloat16()} if biased else {}
                tensors |= {f"{expert}.{name}.{part}": tensor for part, tensor in stored.items()}
    return Checkpoint(tensors, weights, biases)


def load(layer, checkpoint):
    experts = layer.routed_experts
    assert list(experts.load_weights(checkpoint.tensors.items()))
    experts.quant_method.process_weights_after_loading(experts)
    return layer


def batch(hidden=256, tokens=9, experts=EXPERTS):
    x, logits = torch.randn(tokens, hidden, dtype=torch.bfloat16), torch.randn(tokens, experts)
    chosen, ids = logits.topk(TOP_K)
    return x, logits, ids, chosen.softmax(1)


def assert_close(got, want, kind):
    """By the relative L2 error that the manual promises: 8-bit formats quantise the activations, and others do not."""
    limit = 0.06 if "fp8" in kind else 0.03 if kind == "int8" else 0.01
    assert got.shape == want.shape
    error = (got.cpu().double() - want).norm() / want.norm()
    assert error <= limit, f"{kind} is off by {error:.2%}"


def forward(engine, layer, x, logits):
    with set_forward_context(None, engine, num_tokens=len(x)):
        return layer(x.clone(), logits)


def score(name):
    return counts()[name]["served"], counts()[name]["declined"]
