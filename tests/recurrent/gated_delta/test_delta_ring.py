"""Whatever an engine does with a ring, its results are those of the token loop."""

import random
from dataclasses import replace

import pytest
import torch
from delta_inputs import set_gates, verified
from helpers import assert_same, cloned, no_sync, spaced
from ring_engine import RingEngine

from tilestep import StateRing, Unsupported, gated_delta_ring_flush, gated_delta_ring_update
from tilestep.harness.families.delta.cases import UpdateCase
from tilestep.harness.families.delta.ring_cases import RING_POOLS, RingAcceptCase, RingCase, RingFlushCase

REQUESTS = 3
VERIFY = RingCase("", [4, 3], held=[14, 5])
SCHEDULED = RingCase("", [1, 1], held=[15, 4], flushes=[0])


def run_a_mix(where, seed, graphs=False):
    choose = random.Random(seed)
    drafts, dtype = choose.choice([1, 3, 7]), choose.choice([torch.float32, torch.bfloat16])
    heads = (2, 4, 128, 128) if where.device.type == "cuda" else choose.choice([(1, 2, 16, 16), (1, 1, 40, 20)])
    case, window = UpdateCase("", [], heads, choose.choice([2, 4]), dtype), choose.randint(drafts + 1, drafts + 4)
    engine, starts = RingEngine(case, where, REQUESTS, drafts, window, seed, graphs), []
    for request in range(REQUESTS):
        engine.prefill(request, choose.randint(1, 9), new=True)
    kinds = ["verify"] * 14 + ["decode"] * 4 + ["reuse", "extend", "flush", "leave"]
    for kind in [*choose.sample(kinds, len(kinds)), "verify"]:
        request = choose.randrange(REQUESTS)
        if kind == "verify":
            lengths = [choose.choice([choose.randint(0, 1 + drafts), 1 + drafts]) for _ in range(REQUESTS)]
            engine.step(lengths, [choose.randint(1, max(length, 1)) for length in lengths])
        elif kind == "decode":
            engine.step([1] * REQUESTS, [1] * REQUESTS)
        elif kind in ("reuse", "extend"):
            engine.prefill(request, choose.randint(1, 9), new=kind == "reuse")
        else:
            (engine.flush if kind == "flush" else engine.decode_without_the_ring)(request)
        starts += engine.ring.cursors.sum(1).tolist()
    assert max(starts) > engine.ring.updates.shape[2], "no ring wrapped around"
    for request in range(REQUESTS):
        engine.flush(request)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_steps_equals_the_token_loop(off_ascend, seed):
    run_a_mix(off_ascend, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_so_it_does_in_a_graph(gpu, seed):
    run_a_mix(gpu, seed, graphs=True)


def long_output(where, tokens, size, log_decay, b):
    """Return the error of the state after rounds of 8 accepted tokens that fold 16."""
    case = UpdateCase("", [], (1, 1, size, size), dtype=torch.float32)
    engine = RingEngine(case, where, 1, 7, 16)
    engine.prefill(0, 1, new=True)
    qkvz, ba = engine.draw(tokens)
    set_gates({"weights": engine.weights, "ba": ba}, ba[:, :1] + b, log_decay)
    for first in range(0, tokens, 8):
        engine.step([8], [8], [qkvz[first : first + 8], ba[first : first + 8]])
    engine.flush(0)
    return ((engine.states[1] - engine.true_states[1]).norm() / engine.true_states[1].norm()).item()


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("log_decay", "b"), [(-1e-4, 0), (-1e-5, -9)], ids=["strong writes", "weak writes"])
def test_a_state_does_not_drift_over_10000_tokens_of_slow_decay(off_ascend, log_decay, b):
    interpreted = off_ascend.device.type == "cpu" and off_ascend.backend == "triton"
    if interpreted and b == 0:
        pytest.skip("the interpreter takes minutes for each, so it has only the state that forgets least")
    assert long_output(off_ascend, 10_000, 16 if interpreted else 128, log_decay, b) < 1e-3


def test_a_schedule_of_the_callers_equals_the_token_loop(off_ascend):
    where, case = off_ascend, UpdateCase("", [11], dtype=torch.float32)
    given = case.arguments(where.device, where.backend)
    expected, layer = case.expected(given), [given[name] for name in ("weights", "conv_states", "states")]
    ring, position = StateRing.empty(given["weights"], given["states"], window=3)._replace(cursors=None), 0
    for token in range(11):
        flush, own = position == 3 or token == 5, slice(token, token + 1)
        schedule = {"write_positions": where.ints([position]), "flush": where.flags([flush]), "backend": where.backend}
        out = gated_delta_ring_update(
            given["qkvz"][own], given["ba"][own], *layer, ring, given["state_indices"], **schedule
        )
        torch.testing.assert_close(out.double(), expected.out[own], rtol=1e-3, atol=1e-3)
        position = 0 if flush else position + 1
    last = {"write_positions": where.ints([position]), "backend": where.backend}
    gated_delta_ring_flush(given["weights"], given["states"], ring, given["state_indices"], **last)
    torch.testing.assert_close(given["states"], expected.states, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("column", ["qkvz", "ba"])
def test_a_nan_draft_spoils_no_earlier_token_and_no_other_sequence(off_ascend, column):
    clean = VERIFY.arguments(off_ascend.device, off_ascend.backend)
    spoilt = cloned(clean)
    spoilt[column][2] = torch.nan
    want, got = VERIFY.run(clean), verified(VERIFY, spoilt)
    assert_same(got[[0, 1, 4, 5, 6]], want[[0, 1, 4, 5, 6]])
    assert got[2:4].isnan().all()


@pytest.mark.parametrize(("settled", "narrower"), [(False, 4), (True, 1)])
def test_a_sequence_has_the_same_bits_in_a_large_batch(gpu_kernels, settled, narrower):
    size, count, k_heads = (128, 40, 2) if gpu_kernels.device.type == "cuda" else (64, 3, 12)
    heads = k_heads, 4 if count > 3 else 48, size, size // narrower
    case = RingCase("", [2] * count, heads, held=[15] + [3] * (count - 1))
    whole = case.arguments(gpu_kernels.device, gpu_kernels.backend) | {"settled": settled}
    alone = cloned(whole)
    alone.update(
        {name: alone[name][:n] for name, n in (("qkvz", 2), ("ba", 2), ("query_start_loc", 2), ("state_indices", 1))}
    )
    assert_same(case.run(alone), case.run(whole)[:2])
    for name in ("states", *RING_POOLS):
        assert_same(alone[name][alone["state_indices"]], whole[name][alone["state_indices"]])


@pytest.mark.parametrize("case", [VERIFY, SCHEDULED], ids=["cursors", "a schedule"])
def test_any_strides_will_do(off_ascend, case):
    given = case.arguments(off_ascend.device, off_ascend.backend)
    verified(case, {name: spaced(value) if torch.is_tensor(value) else value for name, value in given.items()})


@pytest.mark.parametrize("cursor", [(-5, 3), (2**30, 3), (0, -1), (0, 2**30)], ids=str)
def test_a_wrong_cursor_touches_no_other_line_and_is_reported(off_ascend, monkeypatch, cursor):
    given = VERIFY.arguments(off_ascend.device, off_ascend.backend)
    given["cursors"][given["state_indices"][0]], before = off_ascend.ints(cursor), cloned(given)
    VERIFY.run(given)
    for name in ("states", *RING_POOLS):
        assert_same(given[name][[0, 3]], before[name][[0, 3]])
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    with pytest.raises(ValueError, match=r"ring.cursors\[\d, \d\] is"):
        VERIFY.run(given)


ACCEPT, FLUSH = RingAcceptCase("", [4, 3], held=[1, 2], accepted=[1, 2]), RingFlushCase("", [1], held=[1])


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        (VERIFY, lambda given: {"max_query_len": 9}, "max_query_len is 9; expected 1 to 8"),
        (VERIFY, lambda given: {"max_query_len": 5}, "the ring has 20 rows; steps of 5 tokens need 21"),
        (VERIFY, lambda given: {"window": 20}, "a window of 20 needs at least 21"),
        (VERIFY, lambda given: {"conv_states": given["conv_states"][..., :4]}, "conv_states has 4 columns"),
        (VERIFY, lambda given: {"keys": given["keys"][:, :, 1:]}, "ring.keys has shape"),
        (VERIFY, lambda given: {"log_decays": given["log_decays"].half()}, "ring.log_decays has dtype float16"),
        (VERIFY, lambda given: {"state_indices": given["state_indices"][:, None]}, "state_indices has shape"),
        (VERIFY, lambda given: {"flush": given["state_indices"]}, "flush is given, but the ring has cursors"),
        (VERIFY, lambda given: {"keys": given["updates"][:, :1]}, "overlaps"),
        (SCHEDULED, lambda given: {"flush": None}, "flush is missing"),
        (SCHEDULED, lambda given: {"num_accepted_tokens": given["state_indices"]}, "no drafts"),
        (ACCEPT, lambda given: {"cursors": None}, "no cursors to move"),
        (ACCEPT, lambda given: {"query_start_loc": None}, "there is no query_start_loc"),
        (ACCEPT, lambda given: {"max_query_len": -1}, "max_query_len is -1"),
        (FLUSH, lambda given: {"cursors": None}, "write_positions is missing"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(case, change, message):
    given = case.arguments(torch.device("cpu"))
    before = cloned(given)
    with pytest.raises(Unsupported, match=message):
        case.run(given | change(given))
    for name in given.keys() & {"states", "conv_states", *RING_POOLS}:
        assert_same(given[name], before[name])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (replace(SCHEDULED, flushes=[]), "takes the ring's last row"),
        (replace(ACCEPT, accepted=[1, 4]), r"tokens\[1\] is 4"),
    ],
)
def test_a_wrong_value_is_reported_on_request(monkeypatch, case, message):
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    with pytest.raises(ValueError, match=message):
        case.run(case.arguments(torch.device("cpu")))


def test_a_sequence_that_has_a_line_and_no_row_is_reported_on_request(monkeypatch):
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    case = replace(VERIFY, other_rows=2)
    given = case.arguments(torch.device("cpu"))
    case.run(cloned(given))
    given["token_indices"][4] = -1
    with pytest.raises(ValueError, match=r"state_indices\[1\] is \d+; expected padding"):
        case.run(given)


@pytest.mark.parametrize("case", [VERIFY, SCHEDULED, ACCEPT, FLUSH], ids=["verify", "a schedule", "accept", "flush"])
def test_torch_compile_traces_each_function_whole(case):
    given = case.arguments(torch.device("cpu"))
    expected = case.expected(given)
    case.compare(given, torch.compile(case.run, fullgraph=True, backend="aot_eager")(given), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [VERIFY, SCHEDULED, ACCEPT, FLUSH], ids=["verify", "a schedule", "accept", "flush"])
def test_no_call_makes_the_host_wait(gpu, case):
    given = case.arguments(gpu.device, gpu.backend)
    expected = case.expected(given)
    with no_sync():
        result = case.run(given)
    case.compare(given, result, expected)
