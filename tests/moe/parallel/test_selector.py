import pytest

from tilestep import CommMethod, select_comm_method

ALLGATHER, MC2, FUSED, ALLTOALL = CommMethod


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("TILESTEP_FUSED_MC2", "VLLM_ASCEND_ENABLE_FUSED_MC2"):
        monkeypatch.delenv(name, raising=False)


def select(tokens=8, **changes):
    return select_comm_method(tokens, **{"ep_size": 8, "capacity": 8, "quantized": True, **changes})


@pytest.mark.parametrize(
    ("changes", "method"),
    [
        ({}, MC2),
        ({"tokens": 9}, ALLTOALL),
        ({"ep_size": 1, "fused_mode": 1}, ALLGATHER),
        ({"chip": "a2", "ep_size": 15, "fused_mode": 2}, ALLGATHER),
        ({"chip": "a2", "ep_size": 16, "fused_mode": 2}, MC2),
        ({"chip": "a2", "ep_size": 16, "tokens": 9}, ALLGATHER),
        ({"fused_mode": 1, "ep_size": 16, "tokens": 9}, FUSED),
        ({"fused_mode": 1, "ep_size": 17, "tokens": 9}, ALLTOALL),
        ({"fused_mode": 1, "ep_size": 17}, FUSED),
        ({"fused_mode": 2, "chip": "a3"}, FUSED),
        ({"fused_mode": 2, "tokens": 9}, ALLTOALL),
        ({"fused_mode": 2, "quantized": False}, MC2),
        ({"fused_mode": 1, "quantized": False, "tokens": 9}, ALLTOALL),
        ({"fused_mode": 1, "peer_memory": False}, MC2),
    ],
)
def test_the_first_matching_row_decides(changes, method):
    assert select(**changes).method is method


def test_our_variable_outranks_vllm_ascends_and_the_argument_outranks_both(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FUSED_MC2", "2")
    assert select().method is FUSED
    monkeypatch.setenv("TILESTEP_FUSED_MC2", "0")
    assert (select().method, select(fused_mode=2).method) == (MC2, FUSED)


def test_other_modes_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="fused_mode is 3"):
        select(fused_mode=3)
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FUSED_MC2", "yes")
    with pytest.raises(ValueError, match="VLLM_ASCEND_ENABLE_FUSED_MC2 is 'yes'"):
        select()
