"""Stand-ins for an NPU's libraries, so that the real vLLM Ascend runs on a CPU.

Whatever computes a value on a path that we test is written here in PyTorch, from the way that vLLM Ascend calls it, and
shares no code with tilestep. All the rest is a mock. So these say nothing of what the real libraries do.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

PICTURES = (("qwen2", "image"), ("qwen3", "video"))
MOCKED = ("torch_npu", "fla_npu", "acl", "triton.language.extra.cann", "vllm_ascend.vllm_ascend_C")
# Qwen3.5 imports these for pictures. They need torchvision, whose wheel needs CUDA.
MOCKED += tuple(f"transformers.models.{name}_vl.{kind}_processing_{name}_vl" for name, kind in PICTURES)
NZ = 29


class MockModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, mock.MagicMock(name=f"{self.__name__}.{name}"))


class MockImporter:
    def find_spec(self, name, path, target=None):
        mocked = any(f"{name}.".startswith(f"{root}.") for root in MOCKED)
        return ModuleSpec(name, self, is_package=True) if mocked else None

    def create_module(self, spec):
        return MockModule(spec.name)

    def exec_module(self, module):
        pass


class OnTheHost(TorchFunctionMode):
    """Tensors that are asked for on the NPU, or in pinned memory, are plain CPU ones."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {name: value for name, value in (keywords or {}).items() if name != "pin_memory"}
        if str(keywords.get("device")).startswith("npu"):
            keywords["device"] = "cpu"
        if function is torch.device and str(arguments[0]).startswith("npu"):
            return torch.device("cpu")
        return arguments[0] if function is torch.Tensor.pin_memory else function(*arguments, **keywords)


def retiled(weight):
    """Like NZ, this keeps the shape and the strides and moves the values. It is its own inverse."""
    return weight.flip(-1)


def npu_format_cast(weight, format):
    assert format == NZ
    return retiled(weight)


def npu_dynamic_quant(x, dst_type=torch.int8):
    scales = x.float().abs().amax(-1).clamp(min=1e-30) / 127
    return (x.float() / scales[:, None]).round().to(dst_type), scales


def npu_swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return (functional.silu(gate) * up).to(x.dtype)


def npu_moe_gating_top_k(logits, k, *, renorm, norm_type, **options):
    assert (renorm, norm_type) == (1, 0)
    chosen, ids = logits.float().topk(k)
    return chosen.softmax(1).to(logits.dtype), ids.int(), None


def npu_moe_init_routing_v2(x, ids, *, expert_num, quant_mode, active_expert_range, **options):
    assert quant_mode == 1 and active_expert_range == [0, expert_num]
    order = ids.flatten().argsort(stable=True)
    codes, scales = npu_dynamic_quant(x[order // ids.shape[1]])
    return codes, order.argsort(), ids.flatten().bincount(minlength=expert_num), scales


def grouped_product(x, x_scale, weight, weight_scale, ends):
    spans = enumerate(pairwise([0, *ends.tolist()]))
    products = [x[a:b].float() @ retiled(weight[expert]).float() * weight_scale[expert] for expert, (a, b) in spans]
    return torch.cat(products) * x_scale[:, None]


def grouped_matmul_swiglu_quant_weight_nz(*, x, weight, group_list, weight_scale, x_scale, bias, swiglu_limit):
    assert bias is None and not swiglu_limit
    return *npu_dynamic_quant(npu_swiglu(grouped_product(x, x_scale, weight, weight_scale, group_list))), None


def npu_grouped_matmul(*, x, weight, scale, per_token_scale, group_list, group_list_type, output_dtype, **options):
    assert group_list_type == 1
    return [grouped_product(x[0], per_token_scale[0], weight[0], scale[0], group_list.cumsum(0)).to(output_dtype)]


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    routes = permuted_tokens[sorted_indices].unflatten(0, probs.shape)
    return (routes.float() * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def convolve(rows, weight, bias, activation):
    """`rows` is [history + tokens, channels]."""
    filters, bias = weight.t()[:, None].float(), None if bias is None else bias.float()
    result = functional.conv1d(rows.t().float(), filters, bias, groups=len(filters)).t()
    return functional.silu(result) if activation else result


def causal_conv1d_fn(
    x, weight, bias, *, conv_states, query_start_loc, cache_indices, has_initial_state, activation, pad_slot_id,
    null_block_id, head_num=0, validate_data=False,
):  # fmt: skip
    out, kept = torch.zeros(x.shape, dtype=x.dtype), len(weight) - 1
    for (a, b), line, resumes in zip(pairwise(query_start_loc), cache_indices, has_initial_state, strict=True):
        if b > a and line not in (pad_slot_id, null_block_id):
            rows = torch.cat([conv_states[line, :kept] * resumes, x[a:b]])
            out[a:b], conv_states[line, :kept] = convolve(rows, weight, bias, activation), rows[-kept:]
    return torch.stack(out.chunk(head_num, 1)) if head_num else out


def causal_conv1d_update(
    x, conv_state, weight, *, bias, activation, conv_state_indices, query_start_loc, max_query_len, null_block_id, out,
    num_accepted_tokens=None,
):  # fmt: skip
    for row, ((a, b), line) in enumerate(zip(pairwise(query_start_loc), conv_state_indices, strict=True)):
        if b > a and line != null_block_id:
            first = 0 if num_accepted_tokens is None else num_accepted_tokens[row] - 1
            rows = torch.cat([conv_state[line, first : first + len(weight) - 1], x[a:b]])
            out[a:b], conv_state[line, : len(rows) - 1] = convolve(rows, weight, bias, activation), rows[1:]
    return out


def install():
    """Call this before vLLM is imported."""
    sys.meta_path.insert(0, MockImporter())
    sys.modules["vllm.cumem_allocator"] = None  # It would load CUDA's driver, and vLLM does without it.
    torch_npu, fla = importlib.import_module("torch_npu"), importlib.import_module("fla_npu.ops.ascendc")
    torch.npu = torch_npu.npu = sys.modules["torch.npu"] = MockModule("torch.npu")
    torch.npu.Stream, torch.npu.Event = type("Stream", (), {}), type("Event", (), {})
    torch.npu.get_soc_version.return_value = 223  # An Ascend910B3, which is an A2.
    torch.npu.current_device.return_value = "cpu"
    torch.npu.is_current_stream_capturing.return_value = False
    for function in (
        npu_format_cast, npu_dynamic_quant, npu_moe_gating_top_k, npu_moe_init_routing_v2, npu_grouped_matmul,
        npu_moe_token_unpermute, npu_swiglu,
    ):  # fmt: skip
        setattr(torch_npu, function.__name__, function)
    torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz = grouped_matmul_swiglu_quant_weight_nz
    fla.causal_conv1d_fn, fla.causal_conv1d_update = causal_conv1d_fn, causal_conv1d_update
