"""A plugin that lets SGLang run on a CPU as it would on a GPU.

Its scheduler, radix cache, loaders, layers and delta-rule kernels are its own, and Triton's interpreter runs those
kernels. The matmuls that it takes from compiled libraries are done here in PyTorch, from what SGLang passes them.
"""

import sys
from contextlib import nullcontext
from functools import cache
from unittest import mock

import torch
from safetensors.torch import load_file

from tilestep.integrations.common.patches import find, rebind

QUANTISATION = "sglang.srt.layers.quantization"
SCHEMES = f"{QUANTISATION}.compressed_tensors.schemes"
MARLINS = (
    f"{QUANTISATION}.gptq.schemes.gptq_moe:GPTQMarlinMoEScheme",
    f"{QUANTISATION}.awq.schemes.awq_moe:AWQMoEScheme",
    f"{QUANTISATION}.modelopt_quant:ModelOptNvFp4FusedMoEMethod",
    f"{SCHEMES}:CompressedTensorsWNA16MoE",
    f"{SCHEMES}:CompressedTensorsW4A16Nvfp4MoE",
)


def floats(codes, scales):
    """`scales` has one for the matrix, for each row, or for each block."""
    if scales is None:
        return codes.float()
    grid = scales.float().reshape(-1, 1) if scales.dim() < 2 else scales.float()
    rows, columns = (-(-size // count) for size, count in zip(codes.shape, grid.shape, strict=True))
    return codes.float() * grid.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def in_fp8(x):
    """As SGLang's kernels for FP8 blocks round their inputs."""
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def run_experts(x, routes, matrices_of, rounded=torch.Tensor.float):
    out = torch.zeros(x.shape)
    for expert in routes.topk_ids.unique().tolist():
        (w13, w2), (tokens, places) = matrices_of(expert), (routes.topk_ids == expert).nonzero(as_tuple=True)
        gate, up = (rounded(x[tokens]) @ w13.t()).chunk(2, 1)
        out[tokens] += rounded(torch.nn.functional.silu(gate) * up) @ w2.t() * routes.topk_weights[tokens, places, None]
    return out.to(x.dtype)


def fused_experts(hidden_states, w1, w2, topk_output, moe_runner_config, w1_scale=None, w2_scale=None, **others):
    def matrices_of(expert):
        return [floats(w[expert], s if s is None else s[expert]) for w, s in ((w1, w1_scale), (w2, w2_scale))]

    out = run_experts(hidden_states, topk_output, matrices_of, in_fp8 if others["block_shape"] else torch.Tensor.float)
    return hidden_states.copy_(out) if moe_runner_config.inplace else out


def block_linear(input, weight, weight_scale, **others):
    return (in_fp8(input) @ floats(weight, weight_scale).t()).to(input.dtype)


def fp8_linear(input, weight, weight_scale, **others):
    return (input.float() @ floats(weight.t(), weight_scale.flatten()).t()).to(input.dtype)


def int8_linear(method, layer, x, bias=None):
    return fp8_linear(x, layer.weight, layer.weight_scale)


def scaled_fp8_quant(values, scale):
    return (values / scale).to(torch.float8_e4m3fn), scale


def lay_out_for_marlin(method, layer):
    assert not hasattr(layer, "is_laid_out"), "Marlin would get its weights reordered twice"
    layer.is_laid_out = True
    for parameter in layer.parameters():
        parameter.data.zero_()


def marlin(method, layer, dispatch_output):
    """It reads the floats that the checkpoint stands for, and so knows nothing of how we read the codes."""
    assert layer.is_laid_out
    assert all(parameter.numel() for parameter in layer.parameters())
    tensors = twin_of(find("sglang.srt.runtime_context:get_server_args")().model_path)

    def matrices_of(expert):
        name = f"model.layers.{layer.layer_id}.mlp.experts.{expert}.{{}}_proj.weight"
        gate, up, down = (tensors[name.format(each)].float() for each in ("gate", "up", "down"))
        return torch.cat((gate, up)), down

    out = run_experts(dispatch_output.hidden_states, dispatch_output.topk_output, matrices_of)
    return find("sglang.srt.layers.moe.token_dispatcher:StandardCombineInput")(out)


@cache
def twin_of(folder):
    tensors = load_file(f"{folder}-twin/model.safetensors")
    return {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}


def replace(path, value):
    module, _, name = path.partition(":")
    owner, _, name = name.rpartition(".")
    setattr(find(f"{module}:{owner}"), name, value)


class Counter(int):
    """A kernel's loop variable, which the interpreter would leave a plain int."""

    def to(self, dtype):
        return self


def look_up_late(name):
    """The interpreter swaps Triton's functions while it runs, and so misses one that a module has taken by name."""
    taken = getattr(find("sglang.kernels.ops.attention.fla.op"), name)
    for module in [module for path, module in sys.modules.items() if path.startswith("sglang.kernels")]:
        if vars(module).get(name) is taken:
            setattr(module, name, lambda x: getattr(find("triton.language"), name)(x))


def take_cuda_paths():
    """Where these differ from the portable ones, they are Triton kernels too."""
    kernels, model = "sglang.kernels.ops.attention", vars(find("sglang.srt.models.qwen3_5"))
    fused = {name: value for name, value in vars(find(f"{kernels}.triton_gdn_fused_proj")).items() if "fused" in name}
    vars(find("sglang.srt.layers.attention.linear.gdn_backend")).update(fused)
    rope = find(f"{kernels}.fused_qk_rmsnorm_rope_gate:fused_qk_gemma_rmsnorm_rope_gate")
    model.update({rope.__name__: rope}, _is_cuda=True, _gdn_decode_fused_proj_conv=True, get_stream=lambda _: None)
    replace("sglang.kernels.ops.speculative.cache_locs:_is_cuda", True)
    replace("sglang.kernels.ops.speculative.spec_tree:_is_xpu", True)  # That card's kernels for drafts are Triton's.
    states = "sglang.kernels.ops.mamba.mamba_state_scatter_triton"
    for name in ("fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask"):  # They refuse a CPU.
        rebind(commit := find(f"{states}:{name}"), mock.patch.object(torch.Tensor, "is_xpu", True)(commit))


@cache
def install():
    take_cuda_paths()
    for name in ("exp", "exp2", "log", "log2"):
        look_up_late(name)
    replace("sglang.kernels.ops.attention.fla.chunk_delta_h:range", lambda *ends: map(Counter, range(*ends)))
    sys.modules["vllm._custom_ops"] = (
        mock.Mock()
    )  # Its rotary embedding imports this on a device that it does not know.
    replace("torch:Tensor.pin_memory", lambda tensor: tensor)
    replace("triton.runtime.autotuner:Autotuner._bench", lambda *_, **__: [0.0] * 3)
    replace("sglang.srt.platforms.interface:SRTPlatform.is_cuda", lambda _: True)
    replace("sglang.srt.arg_groups.mamba_hook:_platform_supports_mamba_cache_extra_buffer", lambda: True)
    replace("sglang.kernels.ops.attention.fla.utils:custom_device_ctx", lambda _: nullcontext())
    replace("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe:fused_experts", fused_experts)
    float_experts = f"{QUANTISATION}.unquant:UnquantizedFusedMoEMethod"
    replace(f"{float_experts}.forward_native", find(f"{float_experts}.forward_cuda"))
    for path in MARLINS:
        replace(f"{path}.process_weights_after_loading", lay_out_for_marlin)
        replace(f"{path}.{'apply' if 'modelopt' in path else 'apply_weights'}", marlin)
    replace(f"{QUANTISATION}.w8a8_int8:W8A8Int8LinearMethod.apply", int8_linear)
    checker = f"{QUANTISATION}.compressed_tensors.compressed_tensors:CompressedTensorsConfig._check_scheme_supported"
    replace(checker, lambda _, capability, error=True: capability <= 90)
    for name in ("gptq", "awq"):
        is_compatible = f"{QUANTISATION}.{name}.{name}:{name.upper()}MarlinConfig.is_{name}_marlin_compatible"
        replace(is_compatible, lambda config, name=name: config["quant_method"] == name)
    rebind(find(f"{QUANTISATION}.marlin_utils:verify_marlin_supported"), lambda *_, **__: None)
    rebind(find(f"{QUANTISATION}.fp8_utils:triton_w8a8_block_fp8_linear"), block_linear)
    rebind(find(f"{QUANTISATION}.fp8_utils:apply_fp8_linear"), fp8_linear)
    rebind(find("sglang.kernels.ops.quantization.fp8_kernel:scaled_fp8_quant"), scaled_fp8_quant)
