"""The `gdn` part on vLLM's own layers and pages, and vLLM's own path beside ours."""

import importlib
import sys
from dataclasses import replace
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton.language as tl
from compiles import watch_compiles
from delta_inputs import error_of, nearly_equal_keys
from helpers import assert_same
from vllm import envs
from vllm.forward_context import override_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as module
from vllm.utils.torch_utils import set_default_torch_dtype

from tilestep import Unsupported
from tilestep._runtime.plans import forget_plans
from tilestep.harness.families.delta import vllm_layer
from tilestep.harness.families.delta.cases import PrefillCase, UpdateCase, require_close_rows
from tilestep.harness.families.delta.ring_cases import RING_POOLS, RingCase
from tilestep.harness.families.delta.ring_oracle import true_states_after
from tilestep.integrations.common import mixer
from tilestep.integrations.common.comparison import objection
from tilestep.integrations.common.contest import Size
from tilestep.integrations.common.rehearsal import rehearsal
from tilestep.integrations.vllm import counts, describe
from tilestep.integrations.vllm.counting import logger
from tilestep.integrations.vllm.gdn.contest import MixerContest
from tilestep.integrations.vllm.gdn.mixer import VllmMixer
from tilestep.integrations.vllm.releases import spellings
from tilestep.integrations.vllm.settings import Settings

NAME, HEADS = "model.layers.0.linear_attn", (2, 4, 32, 32)
STEPS = {
    "prefill": PrefillCase("", [70, 3], HEADS, fresh=[1], checkpoints=[64, 0]),
    "mixed": PrefillCase("", [1, 1, 9], HEADS, fresh=[2], spare_tokens=2),
    "decode": UpdateCase("", [1] * 3, HEADS, padding=[2], null_block_id=0),
    "speculative": UpdateCase("", [3, 1, 0], HEADS, accepted=[2, 3, 1], padding=[2], null_block_id=0, spare_tokens=2),
}


@pytest.fixture
def build(engine, monkeypatch):
    """Builds a layer as a model does. With `on_gpu`, the plugin is told that it is not on a CPU."""

    def build(interleaved=False, dtype=torch.bfloat16, on_gpu=False, kind=module.QwenGatedDeltaNetAttention, **changes):
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        text = {f"linear_{name}": size for name, size in zip(names, HEADS, strict=True)}
        text.update(hidden_size=64, hidden_act="silu", rms_norm_eps=1e-6, linear_conv_kernel_dim=4)
        text = SimpleNamespace(**text | changes)
        engine.model_config = SimpleNamespace(hf_text_config=text, dtype=dtype, model="")
        engine.cache_config.mamba_ssm_cache_dtype = "float32"
        with monkeypatch.context() as briefly, set_default_torch_dtype(dtype):
            if on_gpu:
                briefly.setattr(describe, "platform", lambda: "cuda")
            return kind(text, engine, NAME, gqa_interleaved_layout=interleaved).requires_grad_(False)

    return build


def load(layer, given):
    """Give the layer a case's weights and states, and make the case use the layer's pages."""
    weights, (lines, _, columns) = given["weights"], given["conv_states"].shape
    layer.conv1d.weight[:, 0], layer.A_log[:], layer.dt_bias[:], layer.norm.weight[:] = weights._operands()[:4]
    layer.num_spec = columns - 3
    page = given["conv_states"][0].nbytes + given["states"][0].nbytes + 1024
    layer.bind_kv_cache(torch.zeros(lines, 1, 1, page, dtype=torch.int8))
    given.update(
        conv_states=layer.kv_cache[0].mT.copy_(given["conv_states"]), states=layer.kv_cache[1].copy_(given["states"])
    )


def run(layer, given, metadata):
    out = given["qkvz"].new_full((len(given["qkvz"]), layer.num_v_heads // layer.tp_size, HEADS[3]), torch.nan)
    with override_forward_context(
        SimpleNamespace(attn_metadata=metadata and {NAME: metadata}, no_compile_layers={NAME: layer})
    ):
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(
            given["qkvz"], given["ba"], out, module._encode_layer_name(NAME)
        )
    return out.flatten(1)


def served_counts():
    return {name: entry["served"] for name, entry in counts().items() if entry["served"]}


@pytest.mark.parametrize("interleaved", [False, True], ids=["qwen3.5", "qwen3-next"])
@pytest.mark.parametrize("step", STEPS)
def test_each_kind_of_step_is_served_in_vllms_pages(start, build, gpu_kernels, step, interleaved):
    start("gdn", backend="triton")
    case, layer = replace(STEPS[step], interleaved=interleaved), build(interleaved)
    given = case.arguments(gpu_kernels.device)
    load(layer, given)
    expected, metadata = case.expected(given), vllm_layer.metadata_of(case, given, "flashinfer")
    if step == "prefill":
        metadata.checkpoint = MambaPrefillCheckpointMetadata(given["checkpoint_offsets"], given["checkpoint_indices"])
    with watch_compiles() as compiled:
        case.compare(given, run(layer, given, metadata), expected)
    assert served_counts() == {"gdn_layers": 1, f"gdn_{step}": 1} | (
        {"gdn_checkpoints": 1} if step == "prefill" else {}
    )
    assert not compiled and layer.enable_fused_gdn_spec_decode and layer._forward_method == layer.forward_cuda


def test_a_rank_takes_its_share_of_a_ba_that_is_not_sharded(start, build, one_rank):
    """GPTQ and AWQ checkpoints of Qwen3.5 have one."""
    start("gdn", backend="torch")
    case, layer = STEPS["decode"], build()
    given = case.arguments(one_rank)
    layer.num_k_heads, layer.num_v_heads, layer.tp_size, layer.tp_rank, layer.disable_tp_for_ba_proj = 4, 8, 2, 1, True
    layer._tilestep = VllmMixer(layer, Settings(backend="torch"))
    load(layer, given)
    expected, (b, a) = case.expected(given), given["ba"].chunk(2, 1)
    given["ba"] = torch.cat([b * torch.nan, b, a * torch.nan, a], 1)
    case.compare(given, run(layer, given, vllm_layer.metadata_of(case, given, "")), expected)


@pytest.fixture
def for_vllms_kernels(gpu_kernels, monkeypatch):
    """Lets them run in the interpreter, and returns what adapts a case: there they cannot multiply in bf16."""
    if gpu_kernels.device.type == "cuda":
        return lambda case: case
    kernels = [each for name, each in sys.modules.items() if name.startswith("vllm.third_party.flash_linear_attention")]
    for each in kernels:
        if "exp" in vars(each):  # It was bound before the interpreter replaced Triton's.
            monkeypatch.setattr(each, "exp", lambda x: tl.exp(x))
    norm = importlib.import_module("vllm.third_party.flash_linear_attention.ops.layernorm_guard")
    monkeypatch.setattr(norm, "num_compute_units", lambda index: 1)
    # This package's own start-up needs torchvision.
    monkeypatch.setitem(sys.modules, "vllm.models.qwen3_5", module_from_spec(find_spec("vllm.models.qwen3_5")))
    return lambda case: replace(case, dtype=torch.float16)


@pytest.mark.parametrize("interleaved", [False, True], ids=["qwen3.5", "qwen3-next"])
def test_a_step_that_we_refuse_goes_to_vllms_kernels(
    start, build, gpu_kernels, for_vllms_kernels, monkeypatch, interleaved
):
    monkeypatch.setattr(mixer, "gated_delta_update", mock.Mock(side_effect=Unsupported("not this step")))
    start("gdn", backend="torch")
    case = for_vllms_kernels(UpdateCase("", [1, 1], HEADS, interleaved=interleaved))
    layer, given = build(interleaved, on_gpu=True).to(case.dtype), case.arguments(gpu_kernels.device)
    layer.model_config.dtype = case.dtype
    load(layer, given)
    expected = case.expected(given)
    case.compare(given, run(layer, given, vllm_layer.metadata_of(case, given, "")), expected)
    assert served_counts() == {"gdn_layers": 1}
    assert counts()["gdn_decode"]["reasons"] == {"not this step": 1}


def test_with_few_heads_a_long_prompt_goes_to_vllm_with_its_states_untouched(start, build, one_rank, monkeypatch):
    start("gdn", backend="torch")
    case, layer, handed_back = STEPS["mixed"], build(on_gpu=True), []
    given = case.arguments(one_rank)
    load(layer, given)
    monkeypatch.setattr(layer, "_forward_core_fused_norm", lambda **arguments: handed_back.append(arguments))
    metadata, before = vllm_layer.metadata_of(case, given, "flashinfer"), given["states"].clone()
    monkeypatch.setattr("tilestep.integrations.common.policy.MAX_FEW_HEADS_PROMPT", metadata.num_actual_tokens - 1)
    run(layer, given, metadata)
    assert_same(given["states"], before)
    assert len(handed_back) == 1 and ["so few heads" in why for why in counts()["gdn_mixed"]["reasons"]] == [True]


@pytest.mark.parametrize("fault", [TypeError, ValueError])
def test_a_fault_in_our_operator_fails_the_step(start, build, one_rank, monkeypatch, fault):
    monkeypatch.setattr("tilestep.recurrent.gated_delta.torch_backend.run", mock.Mock(side_effect=fault("planted")))
    forget_plans()
    start("gdn", backend="torch")
    case, layer = STEPS["decode"], build(on_gpu=True)
    given = case.arguments(one_rank)
    load(layer, given)
    with pytest.raises(fault, match="planted"):
        run(layer, given, vllm_layer.metadata_of(case, given, ""))
    forget_plans()
    assert counts()["gdn_decode"] == {"served": 0, "declined": 0, "reasons": {}}


def test_a_mixed_step_is_refused_before_either_call_writes(start, build, one_rank, monkeypatch):
    start("gdn", backend="torch")
    case, layer, handed_back = STEPS["speculative"], build(on_gpu=True), []
    given = case.arguments(one_rank)
    load(layer, given)
    monkeypatch.setattr(layer, "_forward_core_fused_norm", lambda **arguments: handed_back.append(arguments))
    metadata, before = vllm_layer.metadata_of(case, given, ""), given["states"].clone()
    metadata.num_prefills, metadata.spec_token_indx = 1, torch.arange(4)
    metadata.non_spec_token_indx, metadata.non_spec_query_start_loc = torch.tensor([4, 5]), torch.tensor([0, 2])
    metadata.non_spec_state_indices_tensor = torch.tensor([1.0])
    run(layer, given, metadata)
    assert_same(given["states"], before)
    assert len(handed_back) == counts()["gdn_mixed"]["declined"] == 1


@pytest.mark.parametrize(
    ("heads", "interleaved", "taken"),
    [((16, 32), False, 1), ((16, 32), True, 1), ((16, 48), False, 1), ((8, 64), False, 0), ((8, 16), False, 1)],
)
def test_a_gpu_takes_unasked_only_the_heads_that_gain(start, build, heads, interleaved, taken):
    start("gdn")
    build(interleaved, on_gpu=True, linear_num_key_heads=heads[0], linear_num_value_heads=heads[1])
    assert counts()["gdn_layers"]["served"] == taken


class OwnKind(module.QwenGatedDeltaNetAttention):
    pass


@pytest.mark.parametrize(
    ("backend", "options", "reason"),
    [
        ("", {}, "our layer is not known to be faster than vLLM's; TILESTEP_VLLM_BACKEND="),
        ("torch", {"dtype": torch.float16}, "the model is not in bf16"),
        ("torch", {"hidden_act": "gelu"}, "activation is not SiLU"),
        ("torch", {"linear_conv_kernel_dim": 9}, "the conv's width is 9"),
        ("torch", {"linear_value_head_dim": 512}, "head_v_dim is 512"),
        ("torch", {"kind": OwnKind}, "its own kind of layer, OwnKind"),
    ],
)
def test_a_layer_that_we_do_not_take_is_left_as_it_was(start, build, backend, options, reason):
    start("gdn", backend=backend)
    layer = build(**options)
    assert type(layer) is options.get("kind", module.QwenGatedDeltaNetAttention)
    assert not layer.enable_fused_gdn_spec_decode and not hasattr(layer, "_tilestep")
    assert [reason in given for given in counts()["gdn_layers"]["reasons"]] == [True]


def test_batch_invariance_keeps_vllms_layer(start, build, monkeypatch):
    start("gdn", backend="torch")
    monkeypatch.setitem(envs.environment_variables, "VLLM_BATCH_INVARIANT", lambda: True)
    assert not hasattr(build(), "_tilestep")
    assert ["VLLM_BATCH_INVARIANT" in reason for reason in counts()["gdn_layers"]["reasons"]] == [True]


@pytest.mark.parametrize("step", ["decode", "mixed", "prefill"])
def test_a_layer_with_room_for_drafts_serves_steps_that_verify_none(start, build, one_rank, step):
    """With `prefill_skip_draft_verification`, the layer counts the drafts and its metadata does not."""
    start("gdn", backend="torch")
    case, layer = replace(STEPS[step], **({"checkpoints": None} if step == "prefill" else {})), build()
    given = case.arguments(one_rank)
    expected, history = case.expected(given), given["conv_states"]
    given["conv_states"] = torch.cat([history, torch.full_like(history[..., :2], torch.nan)], 2)
    load(layer, given)
    out = run(layer, given, vllm_layer.metadata_of(case, given, "flashinfer"))
    case.compare({**given, "conv_states": given["conv_states"][..., :3]}, out, expected)
    assert layer.num_spec == 2 and counts()[f"gdn_{step}"]["served"] == 1


@pytest.mark.parametrize(
    "case",
    [
        UpdateCase("decode", [1, 1], HEADS, interleaved=True),
        UpdateCase("speculative", [3, 3], HEADS, accepted=[2, 3]),
        pytest.param(PrefillCase("mixed", [1, 70], (2, 4, 128, 128), fresh=[1]), marks=pytest.mark.gpu),
    ],
    ids=lambda case: case.label,
)
def test_the_benchmarks_vllm_does_the_same_job(gpu_kernels, for_vllms_kernels, case):
    case = for_vllms_kernels(case)
    given = case.arguments(gpu_kernels.device)
    expected = case.expected(given)
    require_close_rows("out", vllm_layer.bind(case, given)(), expected.out, 0.015)
    require_close_rows("states", given["states"].flatten(1), expected.states.flatten(1), 0.015)


RING_STEPS = {
    "decode": RingCase("", [1] * 4, HEADS, held=[15, 3, 0, 0], flushes=[0], padding=[3], null_block_id=0),
    "speculative": RingCase("", [3, 1, 3], HEADS, held=[14, 15, 2], accepted=[2, 3, 1]),
}


@pytest.fixture
def ring_layer(start, build, engine):
    """Builds a layer under `--use-replayssm`, and moves a case's pools into its pages."""

    def ring_layer(case, given, backend, **options):
        if case.accepted and not spellings()["ring_cursors"]:
            pytest.skip("this vLLM has no ring for drafts")
        start("gdn", backend=backend)
        engine.cache_config.use_replayssm = True
        layer, names = build(**options), ["conv_states", "states", *RING_POOLS]
        layer.conv1d.weight[:, 0], layer.A_log[:], layer.dt_bias[:], layer.norm.weight[:] = given[
            "weights"
        ]._operands()[:4]
        layer.num_spec, layer.use_replayssm_trackers = max(case.lengths) - 1, bool(case.accepted)
        lines, page = len(given["states"]), sum(given[name][0].nbytes for name in names) + 1024
        layer.bind_kv_cache(torch.zeros(lines, 1, 1, page, dtype=torch.int8))
        for name, pool in zip(names + ["cursors"] * bool(case.accepted), layer.kv_cache, strict=False):
            given[name] = (pool.mT if name == "conv_states" else pool).copy_(given[name])
        if len(layer.kv_cache) == len(names):
            layer._replayssm_ring_start = torch.zeros(lines, dtype=torch.int32)
        if not case.accepted:
            layer._replayssm_ring_start[given["state_indices"]] = given["write_positions"]
        return layer

    return ring_layer


def unplanned(metadata):
    """The step's rows of the ring are not known until a layer has planned them."""
    if metadata.write_pos_d is not None:
        metadata.write_pos_d, metadata.is_flush_d = metadata.write_pos_d * 0 + 9, metadata.is_flush_d * 0
    return metadata


@pytest.mark.parametrize("step", RING_STEPS)
def test_a_ring_is_served_in_vllms_pages(ring_layer, gpu_kernels, step):
    case = RING_STEPS[step]
    given = case.arguments(gpu_kernels.device)
    layer = ring_layer(case, given, "triton")
    expected, metadata = case.expected(given), unplanned(vllm_layer.metadata_of(case, given, ""))
    with watch_compiles() as compiled:
        case.compare(given, run(layer, given, metadata), expected)
    assert served_counts() == {"gdn_layers": 1, f"gdn_{step}": 1}
    assert not [binary for binary in compiled if binary.name.startswith("delta_")]
    if step == "decode":
        assert layer._replayssm_ring_start[given["state_indices"][:3]].tolist() == [0, 4, 1]


def test_beside_a_prompt_the_decodes_go_through_the_ring_and_the_prompts_ring_is_emptied(ring_layer, gpu_kernels):
    case = RingCase("", [1] * 3, HEADS, held=[15, 3, 7], flushes=[0])
    given = case.arguments(gpu_kernels.device)
    layer, lines = ring_layer(case, given, "triton"), given["state_indices"]
    mixed = PrefillCase("", [1, 1, 9], HEADS, fresh=[2])
    step = {
        **mixed.arguments(gpu_kernels.device),
        **{name: given[name] for name in ("weights", "conv_states", "states")},
    }
    step["state_indices"], given["qkvz"], given["ba"] = lines, step["qkvz"][:3], step["ba"][:3]
    want = torch.cat([case.expected(given).out[:2], mixed.expected(step).out[2:]])
    metadata = vllm_layer.metadata_of(mixed, step, "flashinfer")
    metadata.write_pos_d, metadata.is_flush_d = given["write_positions"], given["flush"]
    require_close_rows("out", run(layer, step, unplanned(metadata)), want, 0.015)
    assert layer._replayssm_ring_start[lines].tolist() == [0, 4, 0] and counts()["gdn_mixed"]["served"] == 1


def test_a_step_of_a_ring_that_we_refuse_is_not_planned_twice(ring_layer, one_rank, monkeypatch):
    case = RING_STEPS["decode"]
    given = case.arguments(one_rank)
    layer = ring_layer(case, given, "torch", on_gpu=True)
    monkeypatch.setattr(mixer, "gated_delta_ring_update", mock.Mock(side_effect=Unsupported("not this step")))
    monkeypatch.setattr(layer, "_forward_core_fused_norm", mock.Mock())
    run(layer, given, vllm_layer.metadata_of(case, given, ""))
    assert layer._replayssm_ring_start[given["state_indices"]].tolist() == case.held
    assert layer._forward_core_fused_norm.call_count == counts()["gdn_decode"]["declined"] == 1


@pytest.mark.parametrize("step", RING_STEPS)
def test_vllms_own_kernels_read_and_leave_a_ring_as_our_oracle_does(gpu_kernels, for_vllms_kernels, step):
    if step == "speculative" and not spellings()["ring_cursors"]:
        pytest.skip("this vLLM has no ring for drafts")
    case = for_vllms_kernels(replace(RING_STEPS[step], padding=()))
    given = case.arguments(gpu_kernels.device)
    expected = case.expected(given)
    require_close_rows("out", vllm_layer.bind(case, given)(), expected.out, 0.015)
    require_close_rows("states", true_states_after(given).flatten(1), expected.true_states.flatten(1), 0.015)


@pytest.mark.gpu
def test_with_nearly_equal_keys_we_are_no_further_off_than_vllm(gpu):
    case, given = nearly_equal_keys(gpu, torch.bfloat16)
    assert error_of(case, given, case.run) <= error_of(case, given, lambda own: vllm_layer.bind(case, own)())


@pytest.mark.parametrize(
    ("interleaved", "drafts", "ring"), [(False, 0, False), (True, 2, False), (False, 0, True), (False, 2, True)]
)
def test_the_self_check_runs_vllms_gpu_kernels_on_its_own_pools(
    start, engine, build, gpu_kernels, for_vllms_kernels, monkeypatch, caplog, interleaved, drafts, ring
):
    if ring and drafts and not spellings()["ring_cursors"]:
        pytest.skip("this vLLM has no ring for drafts")
    start("gdn", backend="triton")
    case = for_vllms_kernels(UpdateCase("", [1], HEADS, interleaved=interleaved))
    layer = build(interleaved, on_gpu=True).to(case.dtype)
    layer.model_config.dtype = case.dtype
    load(layer, case.arguments(gpu_kernels.device))
    engine.cache_config.use_replayssm = layer.use_replayssm = ring
    layer.num_spec, layer.use_replayssm_trackers = drafts, bool(ring and drafts)
    layer.replayssm_buffer_len = engine.cache_config.replayssm_buffer_len
    monkeypatch.setattr(describe, "platform", lambda: "cuda")
    monkeypatch.setattr("tilestep.integrations.common.comparison._FEWEST_TOKENS", 1)
    # The interpreter cannot run vLLM's prefill.
    sizes = [Size(2), *[Size(70, is_prefill=True)] * (gpu_kernels.device.type == "cuda")]
    before = [pool.clone() for pool in layer.kv_cache]
    with rehearsal(), torch.device("cpu"):
        assert objection(MixerContest(layer), sizes, "vLLM", logger) is None
    assert "self-check passed" in caplog.text and "could not compare" not in caplog.text
    assert_same(list(layer.kv_cache), before)
    assert served_counts() == {"gdn_layers": 1}
