"""The plugin against a stand-in for vLLM. `make test-vllm` runs it in the real one."""

import logging
import re
import sys
from dataclasses import replace

import pytest
import torch
import vllm_stand_in as stand_in
from helpers import NAN, ROOT, assert_same, run_python
from vllm_stand_in import W8A8, Activation, LayerConfig, ParallelConfig, QuantConfig, Stock, apply_experts

import tilestep
from tilestep._runtime import tuned
from tilestep.integrations.vllm import UnsupportedVllm, counts, experts, ledger, plugin, register


@pytest.fixture
def start(monkeypatch, caplog):
    """Loads the plugin into a fresh stand-in. `before` may change that first."""
    monkeypatch.setattr(ledger, "_tallies", {})
    monkeypatch.setattr(plugin, "_installed", set())
    monkeypatch.setattr(experts, "_warmed", set())
    monkeypatch.setattr(ledger.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(ledger.logger, "propagate", False)
    caplog.set_level(logging.INFO, ledger.logger.name)
    torch.manual_seed(0)

    def start(parts="all", device="cuda", before=lambda vllm: None, backend="", force=""):
        for suffix, value in {"": parts, "_BACKEND": backend, "_FORCE_W8A8": force}.items():
            monkeypatch.setenv(f"TILESTEP_VLLM{suffix}", value)
        vllm = stand_in.install(monkeypatch, device)
        before(vllm)
        register()
        return vllm

    return start


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def score(name):
    return counts()[name]["served"], counts()[name]["declined"]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_without_the_switch_the_entry_point_imports_neither_vllm_nor_triton():
    declared = r'\[project.entry-points."vllm.general_plugins"\]\ntilestep = "(.*)"'
    entry_point = re.search(declared, (ROOT / "pyproject.toml").read_text())[1]
    code = f"import pkgutil, sys; pkgutil.resolve_name({entry_point!r})()\n"
    code += "print(sorted({'vllm', 'triton'} & set(sys.modules)))"
    done = run_python("-c", code, TILESTEP_VLLM="")
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        *((word, "") for word in ("", "0", "Off")),
        *((word, "conv slots moe") for word in ("all", "1")),
        ("conv", "conv"),
        (" Slots, moe", "slots moe"),
    ],
)
def test_only_the_named_parts_are_replaced(start, parts, expected):
    vllm = start(parts)
    functions = {
        "conv": vllm.model.update,
        "slots": vllm.block_table.BlockTables.compute_slot_mappings,
        "moe": vllm.int8.backend_to_kernel_cls,
    }
    assert [part for part, found in functions.items() if found.__module__.startswith("tilestep")] == expected.split()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": "conv,slot"}, "TILESTEP_VLLM is 'conv,slot'; expected \"all\", or some of conv, slots, moe"),
        ({"backend": "cuda"}, "TILESTEP_VLLM_BACKEND is 'cuda'"),
        ({"force": "maybe"}, "TILESTEP_VLLM_FORCE_W8A8 is 'maybe'"),
    ],
)
def test_a_misspelt_setting_is_an_error(start, options, message):
    with pytest.raises(ValueError, match=message):
        start(**options)


@pytest.mark.parametrize("name", ["TILESTEP_TUNED", "TILESTEP_CHECK_VALUES"])
def test_a_wrong_setting_of_the_library_stops_the_start(start, monkeypatch, name):
    monkeypatch.setattr(tuned, "_active", None)
    monkeypatch.setenv(name, "absent.json")
    with pytest.raises(ValueError, match=r"absent\.json"):
        start()


def test_loading_twice_wraps_once(start):
    vllm = start()
    first = vllm.model.update, vllm.int8.backend_to_kernel_cls
    register()
    assert (vllm.model.update, vllm.int8.backend_to_kernel_cls) == first
    assert vllm.causal_conv1d.causal_conv1d_update is first[0]


def test_a_changed_vllm_is_named_and_left_alone(start):
    def change(vllm):
        vllm.vllm.__version__ = "0.99.0"
        vllm.block_table.BlockTables.__init__ = lambda self, block_sizes, kernel_block_sizes: None
        del vllm.int8.Int8MoeBackend

    with pytest.raises(UnsupportedVllm) as raised:
        start(before=change)
    heading, slots, moe, advice = str(raised.value).splitlines()
    assert "do not fit vLLM 0.99.0" in heading and "TILESTEP_VLLM" in advice
    assert "slots: " in slots and "takes (self, block_sizes, kernel_block_sizes); expected (self, " in slots
    assert "moe: " in moe and "Int8MoeBackend" in moe
    assert sys.modules["vllm.model"].update.__module__ == "vllm_stand_in"


def test_a_changed_default_is_a_changed_signature(start, monkeypatch):
    monkeypatch.setattr(stand_in.causal_conv1d_fn, "__defaults__", (None, None, "silu", -1, None, None, False))
    with pytest.raises(UnsupportedVllm, match=r"conv: .*null_block_id=None.*expected .*null_block_id=0"):
        start()


def test_a_missing_vllm_is_named(start, monkeypatch):
    with pytest.raises(UnsupportedVllm, match="vllm:__version__ cannot be loaded"):
        start(before=lambda vllm: monkeypatch.setitem(sys.modules, "vllm", None))


def test_another_release_with_the_same_signatures_gets_a_warning(start, caplog):
    start(before=lambda vllm: setattr(vllm.vllm, "__version__", "0.36.1"))
    assert len(warnings(caplog)) == 1 and "not 0.36.1" in warnings(caplog)[0]


def test_another_kind_of_device_is_left_to_vllm(start, caplog):
    assert start(device="xpu").model.update.__module__ == "vllm_stand_in"
    assert "xpu" in warnings(caplog)[0]


def conv_layer(columns=3, width=4):
    """The weight, the bias and a pool of states, stored as vLLM stores it."""
    return torch.randn(8, width), torch.randn(8), torch.randn(5, columns, 8).transpose(1, 2)


@pytest.mark.parametrize(("device", "null"), [("cuda", 0), ("cpu", None)])
def test_prefill_pads_with_line_0_on_a_gpu_alone(start, device, null):
    vllm = start(device=device)
    weight, bias, state = conv_layer()
    x, starts, expected_state = torch.randn(9, 8).t(), ints(0, 4, 6, 9), state.clone()
    # Longer than the batch, as vLLM's buffers may be.
    lines, resumes = ints(3, 0, 1, 2), torch.tensor([True, True, False, True])
    want = tilestep.causal_conv1d_fn(
        x, weight, bias, expected_state, starts, lines[:3], resumes[:3], null_block_id=null
    )
    got = vllm.model.prefill(x, weight, bias, state, starts, lines, resumes, metadata=object(), validate_data=True)
    assert_same((got, state), (want, expected_state))
    assert bool(got[:, 4:6].any()) == (device == "cpu")
    assert vllm.worker_base.WorkerBase().tilestep_counts()["causal_conv1d_fn"]["served"] == 1


@pytest.mark.parametrize(
    ("device", "dtype", "given_out", "overwrites"),
    [
        ("cuda", torch.float32, False, True),
        ("cuda", torch.float32, True, False),
        ("cuda", torch.bfloat16, False, False),
        ("cpu", torch.float32, False, False),
    ],
)
def test_update_overwrites_x_where_vllm_does(start, device, dtype, given_out, overwrites):
    update = start(device=device).model.update
    weight, bias, state = conv_layer()
    x, lines, expected_state = torch.randn(3, 8).to(dtype), ints(2, 0, 4), state.clone()
    before, options = x.clone(), {"out": torch.full_like(x, NAN)} if given_out else {}
    want = tilestep.causal_conv1d_update(x, expected_state, weight, bias, "silu", lines, null_block_id=0)
    got = update(x, state, weight, bias, "silu", conv_state_indices=lines, validate_data=True, **options)
    assert_same((got, state, x), (want, expected_state, want if overwrites else before))
    assert (got is x) == overwrites and got is options.get("out", got)


def test_a_packed_update_is_as_long_as_its_indices(start):
    update = start().model.update
    weight, bias, state = conv_layer(columns=5)
    x, table, expected_state = torch.randn(7, 8), torch.tensor([[2, 9, 9], [4, 9, 9]]), state.clone()
    accepted, starts = ints(2, 3, 1), ints(0, 3, 5, 7)
    want = tilestep.causal_conv1d_update(x, expected_state, weight, bias, None, table, accepted[:2], starts[:3], 3)
    assert_same((update(x, state, weight, bias, None, table, accepted, starts, 3), state), (want, expected_state))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_call_that_we_refuse_reaches_vllm_untouched_and_is_logged_once(start, caplog, device):
    model = start(device=device).model
    for width in (9, 10):
        weight, bias, state = conv_layer(width - 1, width)
        x, lines = torch.randn(2, 8), ints(1, 2, 3)
        before = x.clone(), state.clone()
        given = model.update(x, state, weight, bias, "silu", lines, validate_data=True).given
        assert given["x"] is x and given["conv_state_indices"] is lines and given["activation"] == "silu"
        given = model.prefill(x.t(), weight, bias, state, ints(0, 2), lines, metadata="plan").given
        assert given["cache_indices"] is lines and given.get("kwargs", given)["metadata"] == "plan"
        assert_same((x, state), before)
    reason = "the width of weight is 9; expected 1 to 8"
    assert warnings(caplog) == [f"tilestep leaves causal_conv1d_{op} to vLLM: {reason}" for op in ("update", "fn")]
    assert counts()["causal_conv1d_update"] == {"served": 0, "declined": 2, "reasons": {reason: 2}}


@pytest.mark.parametrize(
    ("columns", "options"),
    [(5, {}), (3, {"num_accepted_tokens": ints(1, 1)}), (3, {"query_start_loc": ints(0, 1, 2)}), (3, {"novel": 1})],
)
def test_the_cpu_update_leaves_speculation_and_unknown_keywords_to_vllm(start, columns, options):
    weight, bias, state = conv_layer(columns)
    result = start(device="cpu").model.update(torch.randn(2, 8), state, weight, bias, None, ints(1, 2), **options)
    assert isinstance(result, Stock) and score("causal_conv1d_update") == (0, 1)


def test_a_wrong_value_that_the_user_asked_to_see_is_not_passed_to_vllm(start, monkeypatch):
    update = start().model.update
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    weight, bias, state = conv_layer()
    with pytest.raises(ValueError, match="expected a line below 5"):
        update(torch.randn(1, 8), state, weight, bias, None, ints(5))


def filled_tables(vllm, **options):
    tables = vllm.block_table.BlockTables([4, 6, 16], 3, 20, [9, 7, 2], "cpu", **options)
    for table in tables.block_tables:
        table.gpu.random_(1, 2**31 - 1)
    return tables


BATCH = ints(2, -1, 0), ints(0, 5, 6, 13, 13), torch.tensor([*range(20, 25), 0, *range(3, 10), *[1] * 7])


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.interpreter)])
@pytest.mark.parametrize("cp", [{}, {"cp_size": 2, "cp_rank": 1, "cp_interleave": 2}])
def test_slots_come_from_each_groups_own_table(start, backend, cp):
    vllm = start(backend=backend)
    tables = filled_tables(vllm, **cp, slot_mapping_enabled=[True, True, False], dcp_sharded=[True, False, True])
    rows, starts, positions = BATCH

    def expected():
        slots = [
            tilestep.compute_slot_mapping(table.gpu, size, starts, positions, idx_mapping=rows, **options)
            for table, size, options in zip(tables.block_tables, (4, 6), (cp, {}), strict=False)
        ]
        return torch.stack([*slots, torch.full_like(positions, -1)])

    got = tables.compute_slot_mappings(*BATCH, 16)
    assert got.data_ptr() == tables.slot_mappings.data_ptr()
    assert_same((got, tables.slot_mappings), (expected()[:, :16], expected()))

    # A table that moves is found again when vLLM records the addresses.
    tables.block_tables[1].gpu = tables.block_tables[1].gpu // 2
    tables.init_block_table_layout_tensors()
    assert tables.addresses[1] == tables.block_tables[1].gpu.data_ptr()
    shorter = torch.zeros(3, 15, dtype=torch.int64)
    assert_same(tables.compute_slot_mappings(*BATCH, 15, out=shorter), expected()[:, :15])
    assert score("compute_slot_mappings") == (2, 0)


def test_an_interleave_that_splits_a_block_is_left_to_vllm(start, caplog):
    tables = filled_tables(start(), cp_size=2, cp_interleave=4)
    assert tables.compute_slot_mappings(*BATCH, 16).given["num_tokens_padded"] == 16
    assert score("compute_slot_mappings") == (0, 1) and "cp_interleave is 4" in warnings(caplog)[0]


def our_class(vllm):
    ours, stock = vllm.int8.backend_to_kernel_cls(vllm.int8.Int8MoeBackend.TRITON)
    assert stock is stand_in.TritonExperts and vllm.int8.backend_to_kernel_cls(vllm.int8.Int8MoeBackend.CPU) == []
    return ours


def moe_layer(tokens=5):
    weights = tilestep.ExpertWeights.quantize(torch.randn(3, 24, 16), torch.randn(3, 16, 12))
    batch = torch.randn(tokens, 16), weights, torch.randint(-1, 3, (tokens, 2)).int(), torch.rand(tokens, 2)
    return QuantConfig(weights.w13_scale[..., None], weights.w2_scale), batch


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_experts_follow_the_map_the_limit_and_weights_on_the_input(start, device):
    ours = our_class(start(device=device))
    config = LayerConfig(swiglu_limit=1.5, moe_parallel_config=ParallelConfig(True, True))
    assert ours.is_supported_config(ours, config, *W8A8, "standard") == (True, None)
    quant, (x, weights, ids, factors) = moe_layer()
    layer, mapping = ours(config, quant), ints(2, -1, 0)
    assert layer.expects_unquantized_inputs
    assert layer.workspace_shapes(5, 24, 16, 2, 3, 3, None, Activation.SILU) == ((0,), (0,), (5, 16))
    for on_input, applied in ((False, factors), (True, torch.ones(5, 2))):
        got, _ = apply_experts(
            layer, x, weights, ids, factors, expert_map=mapping, apply_router_weight_on_input=on_input
        )
        assert_same(got, tilestep.fused_moe(x, weights, ids, applied, expert_map=mapping, swiglu_limit=1.5))
    assert (score("moe_layers"), score("fused_moe")) == ((1, 0), (2, 0))
    with pytest.raises(ValueError, match="the layer was built for"):
        apply_experts(layer, x, weights, ids, factors, activation=Activation.GELU)


@pytest.mark.parametrize(
    ("config", "scheme", "layout", "reason"),
    [
        (LayerConfig(activation=Activation.GELU), W8A8, "standard", "gelu"),
        (LayerConfig(has_bias=True), W8A8, "standard", "biases"),
        (LayerConfig(is_lora_enabled=True), W8A8, "standard", "LoRA"),
        (LayerConfig(experts_per_token=33), W8A8, "standard", "top-k is 33"),
        (LayerConfig(moe_parallel_config=ParallelConfig(True, all2all_backend="deepep")), W8A8, "standard", "deepep"),
        (LayerConfig(), (W8A8[0], "int8 per tensor"), "standard", "scheme"),
        (LayerConfig(), W8A8, "batched", "batched"),
    ],
)
def test_a_layer_that_is_not_ours_is_declined_when_vllm_chooses(start, caplog, config, scheme, layout, reason):
    ours = our_class(start())
    for _ in range(2):
        supported, why = ours.is_supported_config(ours, config, *scheme, layout)
        assert not supported and reason in why
    assert score("moe_layers") == (0, 2) and len(warnings(caplog)) == 1


W8A16 = {"use_int8_w8a8": False, "use_int8_w8a16": True, "per_act_token_quant": False}


@pytest.mark.parametrize(
    ("config", "changes", "hook", "reason"),
    [
        (LayerConfig(), {"w2_bias": torch.zeros(3, 16)}, None, "w2_bias"),
        (LayerConfig(), {"per_act_token_quant": False}, None, "per token"),
        (LayerConfig(), W8A16, None, "W8A16"),
        (LayerConfig(swiglu_alpha=1.702), {}, None, "alpha"),
        (LayerConfig(), {}, print, "unweighted"),
    ],
)
def test_a_layer_that_turns_out_not_to_be_ours_runs_as_vllms(start, caplog, config, changes, hook, reason):
    quant, batch = moe_layer()
    layer = our_class(start())(config, replace(quant, **changes))
    layer.post_gemm2_hook = hook
    assert not layer.expects_unquantized_inputs
    assert layer.workspace_shapes(5, 24, 16, 2, 3, 3, None, Activation.SILU)[0] == (5, 2, 24)
    output, result = apply_experts(layer, *batch, a1q_scale="scales")
    assert result.given["output"] is output and result.given["a1q_scale"] == "scales" and output.isnan().all()
    assert score("fused_moe") == (0, 1) and reason in warnings(caplog)[-1]


@pytest.mark.parametrize("options", [{"force": "1"}, {"device": "cpu"}])
def test_weight_only_experts_are_served_on_request_and_on_a_cpu(start, options):
    quant, batch = moe_layer()
    layer = our_class(start(**options))(LayerConfig(), replace(quant, **W8A16))
    assert_same(apply_experts(layer, *batch)[0], tilestep.fused_moe(*batch))


def test_the_adapters_trace_into_one_graph_that_counting_does_not_invalidate(start):
    vllm = start()
    quant, (x, weights, ids, factors) = moe_layer()
    layer, (weight, bias, state) = our_class(vllm)(LayerConfig(), quant), conv_layer()
    prefill, update, lines, starts = vllm.model.prefill, vllm.model.update, ints(1, 0, 2, 3, 4), ints(0, 2, 5)

    def step(state):
        hidden = apply_experts(layer, x, weights, ids, factors)[0][:, :8]
        hidden = prefill(hidden.t(), weight, bias, state, starts, lines).t()
        return update(hidden, state, weight, bias, "silu", lines)

    compiled, twin = torch.compile(step, fullgraph=True, backend="aot_eager"), state.clone()
    assert_same((compiled(state), state), (step(twin), twin))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same((compiled(state), state), (step(twin), twin))
