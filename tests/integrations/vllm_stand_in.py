"""A small vLLM for tests: the names and signatures of 0.35, over functions that only say that they were called."""

import enum
import sys
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

import torch

CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
CPU_CONV = "vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d"
MOE = "vllm.model_executor.layers.fused_moe"
W8A8 = ("int8 per channel", "int8 per token")


@dataclass
class Stock:
    """What vLLM's own code returns here: the arguments that reached it."""

    given: dict


def causal_conv1d_fn(
    x, weight, bias, conv_states, query_start_loc, cache_indices=None, has_initial_state=None, activation="silu",
    pad_slot_id=-1, null_block_id=0, metadata=None, validate_data=False,
):  # fmt: skip
    return Stock(locals())


def causal_conv1d_update(
    x, conv_state, weight, bias=None, activation=None, conv_state_indices=None, num_accepted_tokens=None,
    query_start_loc=None, max_query_len=-1, null_block_id=0, validate_data=False, out=None,
):  # fmt: skip
    return Stock(locals())


def causal_conv1d_fn_cpu(
    x, weight, bias, conv_states, query_start_loc, cache_indices=None, has_initial_state=None, activation="silu",
    pad_slot_id=-1, **kwargs,
):  # fmt: skip
    return Stock(locals())


def causal_conv1d_update_cpu(
    x, conv_state, weight, bias=None, activation=None, conv_state_indices=None, query_start_loc=None, pad_slot_id=None,
    **kwargs,
):  # fmt: skip
    return Stock(locals())


def block_tables_class():
    class BlockTables:
        def __init__(
            self, block_sizes, max_num_reqs, max_num_batched_tokens, max_num_blocks_per_group, device, cp_size=1,
            cp_rank=0, cp_interleave=1, slot_mapping_enabled=None, dcp_sharded=None, sliding_window_reach=None,
        ):  # fmt: skip
            self.block_sizes, self.cp_size, self.cp_rank, self.cp_interleave = (
                block_sizes,
                cp_size,
                cp_rank,
                cp_interleave,
            )
            everywhere = [True] * len(block_sizes)
            self.slot_mapping_enabled = torch.tensor(slot_mapping_enabled or everywhere, device=device)
            self.dcp_sharded = torch.tensor(dcp_sharded or everywhere, device=device)
            self.block_tables = [
                SimpleNamespace(gpu=torch.zeros(max_num_reqs, blocks, dtype=torch.int32, device=device))
                for blocks in max_num_blocks_per_group
            ]
            self.slot_mappings = torch.zeros(len(block_sizes), max_num_batched_tokens + 3, dtype=torch.int64)[:, :-3]
            self.init_block_table_layout_tensors()

        def init_block_table_layout_tensors(self):
            self.addresses = [table.gpu.data_ptr() for table in self.block_tables]

        def compute_slot_mappings(self, idx_mapping, query_start_loc, positions, num_tokens_padded, out=None):
            return Stock(locals())

    return BlockTables


Activation = enum.Enum("Activation", {"SILU": "silu", "GELU": "gelu"})
Int8MoeBackend = enum.Enum("Int8MoeBackend", ["TRITON", "CPU"])


@dataclass
class ParallelConfig:
    use_all2all_kernels: bool = False
    use_ag_rs_all2all_kernels: bool = False
    use_passthrough_all2all: bool = False
    all2all_backend: str = "allgather_reducescatter"


@dataclass
class ActivationConfig:
    clamp_limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0


@dataclass
class LayerConfig:
    activation: Activation = Activation.SILU
    experts_per_token: int = 2
    has_bias: bool = False
    is_lora_enabled: bool = False
    device: str = "cpu"
    swiglu_limit: float | None = None
    swiglu_alpha: float = 1.0
    moe_parallel_config: ParallelConfig = field(default_factory=ParallelConfig)


@dataclass
class QuantConfig:
    w1_scale: torch.Tensor
    w2_scale: torch.Tensor
    use_int8_w8a8: bool = True
    use_int8_w8a16: bool = False
    per_act_token_quant: bool = True
    w1_bias: object = None
    w2_bias: object = None
    w1_zp: object = None
    w2_zp: object = None
    a1_scale: object = None
    a2_scale: object = None
    block_shape: object = None


class TritonExperts:
    post_gemm2_hook = None
    expects_unquantized_inputs = False

    def __init__(self, moe_config, quant_config, *, activation_key=None):
        self.moe_config, self.quant_config = moe_config, quant_config
        self.activation_config = ActivationConfig(moe_config.swiglu_limit, moe_config.swiglu_alpha)

    @staticmethod
    def is_supported_config(cls, moe_config, weight_key, activation_key, activation_format):
        if activation_format != "standard":
            return False, f"kernel does not support {activation_format} activation format"
        return cls._supports_current_device() and cls._supports_quant_scheme(weight_key, activation_key), None

    @staticmethod
    def _supports_current_device():
        return sys.modules["vllm.platforms"].current_platform.is_cuda_alike()

    @staticmethod
    def _supports_quant_scheme(weight_key, activation_key):
        return TritonExperts._supports_current_device()

    def workspace_shapes(self, M, N, K, topk, global_num_experts, local_num_experts, expert_tokens_meta, activation):
        return (M, topk, N), (M, topk, N), (M, K)

    def apply(
        self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, global_num_experts, expert_map,
        a1q_scale, a2_scale, workspace13, workspace2, expert_tokens_meta, apply_router_weight_on_input,
    ):  # fmt: skip
        return Stock(locals())


def apply_experts(experts, x, weights, topk_ids, topk_weights, **overrides):
    """Call `apply` as vLLM's modular kernel does. Returns the destination, and what `apply` returned."""
    output = torch.full_like(x, float("nan"))
    arguments = dict.fromkeys(
        ("expert_map", "a1q_scale", "a2_scale", "workspace13", "workspace2", "expert_tokens_meta")
    )
    arguments.update(output=output, hidden_states=x, w1=weights.w13, w2=weights.w2, topk_ids=topk_ids)
    arguments.update(topk_weights=topk_weights, activation=Activation.SILU, global_num_experts=weights.num_experts)
    return output, experts.apply(**{**arguments, "apply_router_weight_on_input": False, **overrides})


def install(monkeypatch, device_type):
    """Make these the `vllm` modules until the test ends."""
    platform = SimpleNamespace(
        device_type=device_type, is_cpu=lambda: device_type == "cpu", is_cuda_alike=lambda: device_type == "cuda"
    )
    pair = (causal_conv1d_fn, causal_conv1d_update)
    if device_type == "cpu":
        pair = (causal_conv1d_fn_cpu, causal_conv1d_update_cpu)
    contents = {
        "vllm": {"__version__": "0.35.0"},
        "vllm.platforms": {"current_platform": platform},
        CONV: {"causal_conv1d_fn": pair[0], "causal_conv1d_update": pair[1]},
        CPU_CONV: {"causal_conv1d_fn_cpu": causal_conv1d_fn_cpu, "causal_conv1d_update_cpu": causal_conv1d_update_cpu},
        # A model that imported the functions before the plugin was loaded, under names of its own.
        "vllm.model": {"prefill": pair[0], "update": pair[1]},
        "vllm.v1.worker.gpu.block_table": {"BlockTables": block_tables_class()},
        "vllm.v1.worker.worker_base": {"WorkerBase": type("WorkerBase", (), {})},
        f"{MOE}.experts.triton_moe": {"TritonExperts": TritonExperts},
        f"{MOE}.activation": {"ApplyMoEActivationConfig": ActivationConfig},
        f"{MOE}.config": {
            "FusedMoEConfig": LayerConfig,
            "FusedMoEParallelConfig": ParallelConfig,
            "FusedMoEQuantConfig": QuantConfig,
        },
        f"{MOE}.oracle.int8": {
            "Int8MoeBackend": Int8MoeBackend,
            "backend_to_kernel_cls": lambda backend: [TritonExperts] if backend is Int8MoeBackend.TRITON else [],
        },
        "vllm.model_executor.layers.quantization.utils.quant_utils": {
            "kInt8StaticChannelSym": W8A8[0],
            "kInt8DynamicTokenSym": W8A8[1],
        },
    }
    for name, members in contents.items():
        module = ModuleType(name)
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, name, module)
    # The plugin rebinds these in every module, this one included.
    for function in pair:
        monkeypatch.setitem(globals(), function.__name__, function)
    return SimpleNamespace(**{name.rpartition(".")[2]: sys.modules[name] for name in contents if name != CPU_CONV})
