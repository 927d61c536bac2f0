"""Bad input to the delta rule gets an error that names it, before anything is written."""

import pytest
import torch
from helpers import CPU, assert_same, cloned

from tilestep import BackendError, ExpertWeights, GatedDeltaWeights, warmup
from tilestep.harness.families.delta.cases import CommitCase, PrefillCase, UpdateCase

PREFILL = PrefillCase("", [70, 2], checkpoints=[64, 0], other_rows=1)
UPDATE = UpdateCase("", [3, 2], accepted=[1, 2])
COMMIT = CommitCase("", [3, 3], accepted=[3, 2])
LAYER = {
    "conv_weight": torch.ones(64, 4),
    "A_log": torch.ones(2),
    "dt_bias": torch.ones(2),
    "norm_weight": torch.ones(16),
}
LAYER.update(num_k_heads=1, num_v_heads=2, head_k_dim=16, head_v_dim=16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_k_heads": 3}, ValueError, "num_v_heads is 2; expected a multiple of num_k_heads, 3"),
        ({"num_k_heads": 1.0}, TypeError, "num_k_heads"),
        ({"head_v_dim": 257}, ValueError, "head_v_dim is 257"),
        ({"conv_weight": torch.ones(64, 1, 4)}, ValueError, "conv_weight has shape"),
        ({"conv_weight": torch.ones(64, 9)}, ValueError, "the width of conv_weight is 9"),
        ({"conv_bias": torch.ones(63)}, ValueError, "conv_bias has shape"),
        ({"A_log": torch.ones(2).double()}, TypeError, "A_log"),
        ({"dt_bias": torch.ones(2, device="meta")}, ValueError, "dt_bias is on meta"),
        ({"norm_weight": torch.ones(32)}, ValueError, "norm_weight has shape"),
        ({"eps": float("nan")}, ValueError, "eps is nan"),
        ({"eps": "1e-6"}, TypeError, "eps must be a number"),
        ({"gate": "gelu"}, ValueError, "gate is 'gelu'"),
        ({"interleaved": "no"}, TypeError, "interleaved"),
    ],
)
def test_bad_weights(change, error, message):
    with pytest.raises(error, match=message):
        GatedDeltaWeights(**LAYER | change)


def test_weights_are_wrapped_and_not_copied():
    weights = GatedDeltaWeights(**LAYER, gate="swish")
    assert weights.conv_weight is LAYER["conv_weight"] and weights.to("cpu").A_log is LAYER["A_log"]
    assert (weights.gate, weights.to("meta").device.type) == ("silu", "meta")


def assert_refused(case, name, change, error, message, backend):
    arguments = case.arguments(CPU, backend)
    before = cloned(arguments)
    with pytest.raises(error, match=message):
        case.run({**arguments, name: change(arguments)})
    for written in ("conv_states", "states", "out"):
        assert_same(arguments.get(written), before.get(written))


@pytest.mark.parametrize(
    ("case", "name", "change", "error", "message"),
    [
        (PREFILL, "weights", lambda a: LAYER, TypeError, "weights must be a GatedDeltaWeights, got dict"),
        (PREFILL, "qkvz", lambda a: a["qkvz"][:, :64], ValueError, "qkvz has shape"),
        (UPDATE, "qkvz", lambda a: a["qkvz"].tolist(), TypeError, "qkvz must be a tensor"),
        (PREFILL, "ba", lambda a: a["ba"][1:], ValueError, "ba has shape"),
        (PREFILL, "conv_states", lambda a: a["conv_states"][..., 1:], ValueError, "conv_states has 2 columns"),
        (PREFILL, "conv_states", lambda a: None, TypeError, "conv_states must be a tensor"),
        (PREFILL, "states", lambda a: a["states"][:, :1], ValueError, "states has shape"),
        (PREFILL, "states", lambda a: a["states"][:1].expand(6, -1, -1, -1), ValueError, "states"),
        (PREFILL, "state_indices", lambda a: None, TypeError, "state_indices must be a tensor"),
        (PREFILL, "state_indices", lambda a: a["state_indices"][:1], ValueError, "state_indices has shape"),
        (PREFILL, "query_start_loc", lambda a: None, TypeError, "query_start_loc must be a tensor"),
        (PREFILL, "checkpoint_indices", lambda a: None, ValueError, "pass both or neither"),
        (PREFILL, "token_indices", lambda a: a["token_indices"].float(), TypeError, "token_indices"),
        (PREFILL, "out", lambda a: None, ValueError, "token_indices is given, but there is no out"),
        (PREFILL, "out", lambda a: a["out"].float(), TypeError, "out"),
        (PREFILL, "out", lambda a: a["qkvz"][:, 64:], ValueError, "overlap"),
        (PREFILL, "backend", lambda a: "cuda", ValueError, "backend"),
        (UPDATE, "max_query_len", lambda a: -1, ValueError, "expected the longest sequence's length"),
        (UPDATE, "state_indices", lambda a: a["state_indices"][:, :2], ValueError, "needs one for each"),
        (UPDATE, "conv_states", lambda a: a["conv_states"][..., :4], ValueError, r"needs width - 2 \+ 3 = 5"),
        (COMMIT, "weights", lambda a: None, TypeError, "weights must be a GatedDeltaWeights, got NoneType"),
        (COMMIT, "conv_states", lambda a: a["conv_states"][..., :2], ValueError, "conv_states has 2 columns"),
        (COMMIT, "states", lambda a: a["states"][:, :1], ValueError, "states has shape"),
        (COMMIT, "states", lambda a: a["states"][:1].expand(8, -1, -1, -1), ValueError, "states is written"),
        (COMMIT, "state_indices", lambda a: None, TypeError, "state_indices must be a tensor"),
        (COMMIT, "state_indices", lambda a: a["state_indices"][:, :0], ValueError, "at least one column"),
        (COMMIT, "state_indices", lambda a: a["state_indices"].to("meta"), ValueError, "state_indices is on meta"),
        (COMMIT, "num_accepted_tokens", lambda a: None, TypeError, "num_accepted_tokens must be a tensor"),
        (COMMIT, "num_accepted_tokens", lambda a: [3, 2], TypeError, "num_accepted_tokens must be a tensor"),
        (COMMIT, "num_accepted_tokens", lambda a: torch.tensor([1]), ValueError, "num_accepted_tokens has shape"),
        (COMMIT, "null_block_id", lambda a: 0.5, TypeError, "null_block_id"),
        (COMMIT, "backend", lambda a: "cuda", ValueError, "backend"),
    ],
)
def test_bad_arguments(case, name, change, error, message):
    assert_refused(case, name, change, error, message, "torch")


@pytest.mark.interpreter
def test_ascend_refuses_a_prefill():
    assert_refused(PREFILL, "backend", lambda a: "ascend", BackendError, "does not serve gated_delta_fn", None)


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        (COMMIT, "num_accepted_tokens", lambda a: a["num_accepted_tokens"] + 1, r"tokens\[0\] is 4; expected 1 to 3"),
        (COMMIT, "num_accepted_tokens", lambda a: a["num_accepted_tokens"] - 2, r"tokens\[1\] is 0; expected 1 to 3"),
        (COMMIT, "state_indices", lambda a: a["state_indices"] + 50, "expected a line below 8"),
        (COMMIT, "state_indices", lambda a: a["state_indices"] * torch.tensor([1, 1, -1]), "last accepted token's"),
        (COMMIT, "state_indices", lambda a: a["state_indices"][:, [0, 1, 0]], "nothing else in the call uses"),
        (PREFILL, "checkpoint_indices", lambda a: a["state_indices"].flip(0), "nothing else in the call uses"),
        (PREFILL, "checkpoint_indices", lambda a: a["state_indices"] + 50, "expected a line below 6"),
        (PREFILL, "token_indices", lambda a: a["token_indices"] // 2, "a row that no other token uses"),
        (PREFILL, "token_indices", lambda a: a["token_indices"] + 9, "a row below 73"),
        (UPDATE, "state_indices", lambda a: a["state_indices"][:, [0, 1, 1]], "nothing else in the call uses"),
    ],
)
def test_wrong_values_are_named_on_request(monkeypatch, case, name, change, message):
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    case.verify(CPU, "torch")
    assert_refused(case, name, change, ValueError, message, "torch")


def test_warmup_takes_each_familys_own_arguments():
    given, experts = UPDATE.arguments(CPU), ExpertWeights(torch.ones(2, 32, 16), torch.ones(2, 16, 16))
    weights, pools = given["weights"], {name: given[name] for name in ("conv_states", "states")}
    before = cloned(pools)
    warmup(weights, **pools)
    assert_same(pools, before)
    for message, call in {
        "pass conv_states and states": lambda: warmup(weights),
        "top_k is given, but it goes only with ExpertWeights": lambda: warmup(weights, 2, **pools),
        "conv_states is given, but it goes only with GatedDeltaWeights": lambda: warmup(experts, 2, **pools),
        "states has shape": lambda: warmup(weights, **pools | {"states": pools["states"][:, :1]}),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="top_k"):
        warmup(experts)
