import inspect
import re

import pytest
import torch
from helpers import NAN, assert_same
from vllm import envs
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d as cpu_conv
from vllm.v1.worker.worker_base import WorkerBase

import tilestep
from tilestep.integrations.vllm import counts


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def score(name):
    return counts()[name]["served"], counts()[name]["declined"]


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
    got = vllm.prefill(x, weight, bias, state, starts, lines, resumes, metadata=object(), validate_data=True)
    assert_same((got, state), (want, expected_state))
    assert bool(got[:, 4:6].any()) == (device == "cpu")
    assert WorkerBase.tilestep_counts()["causal_conv1d_fn"]["served"] == 1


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
    update = start(device=device).update
    weight, bias, state = conv_layer()
    x, lines, expected_state = torch.randn(3, 8).to(dtype), ints(2, 0, 4), state.clone()
    before, options = x.clone(), {"out": torch.full_like(x, NAN)} if given_out else {}
    want = tilestep.causal_conv1d_update(x, expected_state, weight, bias, "silu", lines, null_block_id=0)
    got = update(x, state, weight, bias, "silu", conv_state_indices=lines, validate_data=True, **options)
    assert_same((got, state, x), (want, expected_state, want if overwrites else before))
    assert (got is x) == overwrites and got is options.get("out", got)


def test_a_launch_hint_changes_nothing_and_reaches_vllm_with_a_call_that_we_refuse(start):
    update = start(device="cuda", spy=True).update
    hints = {"enable_pdl": True} if "enable_pdl" in inspect.signature(update).parameters else {}
    (weight, bias, state), x = conv_layer(), torch.randn(2, 8)
    want = tilestep.causal_conv1d_update(x, state.clone(), weight, bias, None, ints(1, 2))
    assert_same(update(x, state, weight, bias, None, ints(1, 2), **hints), want)
    weight, bias, state = conv_layer(8, 9)
    assert hints.items() <= update(x, state, weight, bias, None, ints(1, 2), **hints).given.items()


def test_every_entry_to_the_cpus_conv_is_ours(start):
    start("conv", device="cpu")
    entries = [value for name, value in vars(cpu_conv).items() if re.match(r"causal_conv1d_\w+_cpu(_dispatch)?$", name)]
    assert len(entries) >= 2 and all(each.__globals__["__name__"].startswith("tilestep") for each in entries)


def test_batch_invariance_keeps_vllms_conv(start, monkeypatch):
    monkeypatch.setitem(envs.environment_variables, "VLLM_BATCH_INVARIANT", lambda: True)
    assert start("conv", device="cuda").update.__globals__["__name__"].startswith("vllm")


def test_a_packed_update_is_as_long_as_its_indices(start):
    update = start(device="cuda").update
    weight, bias, state = conv_layer(columns=5)
    x, table, expected_state = torch.randn(7, 8), torch.tensor([[2, 9, 9], [4, 9, 9]]), state.clone()
    accepted, starts = ints(2, 3, 1), ints(0, 3, 5, 7)
    want = tilestep.causal_conv1d_update(x, expected_state, weight, bias, None, table, accepted[:2], starts[:3], 3)
    assert_same((update(x, state, weight, bias, None, table, accepted, starts, 3), state), (want, expected_state))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_call_that_we_refuse_reaches_vllm_untouched_and_is_logged_once(start, warnings, device):
    model = start(device=device, spy=True)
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
    assert warnings() == [f"tilestep leaves causal_conv1d_{op} to vLLM: {reason}" for op in ("update", "fn")]
    assert counts()["causal_conv1d_update"] == {"served": 0, "declined": 2, "reasons": {reason: 2}}


@pytest.mark.parametrize(
    ("columns", "options"),
    [(5, {}), (3, {"num_accepted_tokens": ints(1, 1)}), (3, {"query_start_loc": ints(0, 1, 2)}), (3, {"novel": 1})],
)
def test_the_cpu_update_leaves_speculation_and_unknown_keywords_to_vllm(start, columns, options):
    weight, bias, state = conv_layer(columns)
    result = start(device="cpu", spy=True).update(torch.randn(2, 8), state, weight, bias, None, ints(1, 2), **options)
    assert result.given["conv_state"] is state and score("causal_conv1d_update") == (0, 1)


def test_a_wrong_value_that_the_user_asked_to_see_is_not_passed_to_vllm(start, monkeypatch):
    update = start(device="cuda").update
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    weight, bias, state = conv_layer()
    with pytest.raises(ValueError, match="expected a line below 5"):
        update(torch.randn(1, 8), state, weight, bias, None, ints(5))


def test_checking_values_still_hands_back_a_shape_that_we_refuse(start, monkeypatch):
    update = start(device="cuda", spy=True).update
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    weight, bias, state = conv_layer(8, 9)
    assert update(torch.randn(1, 8), state, weight, bias, None, ints(1)).given["conv_state"] is state
    assert score("causal_conv1d_update") == (0, 1)


def test_the_adapters_trace_into_one_graph_that_counting_does_not_invalidate(start):
    vllm, x, (weight, bias, state) = start(device="cuda"), torch.randn(5, 8), conv_layer()
    prefill, update, lines, starts = vllm.prefill, vllm.update, ints(1, 0, 2, 3, 4), ints(0, 2, 5)

    def step(state):
        return update(prefill(x.t(), weight, bias, state, starts, lines).t(), state, weight, bias, "silu", lines)

    compiled, twin = torch.compile(step, fullgraph=True, backend="aot_eager"), state.clone()
    assert_same((compiled(state), state), (step(twin), twin))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same((compiled(state), state), (step(twin), twin))
