"""`decode_attention` on random batches, wrong values, odd layouts and wrong arguments."""

import random
from dataclasses import replace

import pytest
import torch
from helpers import CPU, assert_same, captured, spaced

from tilestep import Unsupported, decode_attention
from tilestep.harness.families.attention.cases import AttentionCase

CASE = AttentionCase("", (20, 5, 33), 4, 2, 16, 16, (2, 1), spare=1)


@pytest.mark.parametrize("seed", range(3))
def test_random_batches_give_the_oracles_result(off_ascend, monkeypatch, seed):
    """With few cores, the programs' runs begin and end inside sequences."""
    if off_ascend.backend == "triton":
        from tilestep.kv.attention import launcher  # It imports Triton.

        plan = launcher.plan
        monkeypatch.setattr(launcher, "plan", lambda call, target: plan(call, replace(target, cores=8)))
    draw = random.Random(seed)
    lengths = [draw.choice((0, 1, 16, 17, draw.randrange(120))) for _ in range(draw.randrange(1, 11))]
    case = AttentionCase("", lengths, 2, 2, 32, 16, new=[draw.randrange(4) for _ in range(3)] + [3], spare=seed)
    case.verify(off_ascend.device, off_ascend.backend, seed)


def test_the_keys_of_one_sequence_spoil_no_other(off_ascend):
    given = CASE.arguments(off_ascend.device, off_ascend.backend)
    want = decode_attention(**given)
    given["kv_cache"][given["block_table"][1, 0], 0, 2, 3] = torch.nan
    got = decode_attention(**given)
    assert got.view(6, 4, 16).isnan().sum(2).tolist() == [[0] * 4] * 2 + [[16, 16, 0, 0]] + [[0] * 4] * 3
    assert_same(got[3:], want[3:])


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("block_table", (2, 1), 2**30, r"block_table\[2, 1\] is 1073741824"),
        ("block_table", (2, 0), -3, r"block_table\[2, 0\] is -3"),
        ("seq_lens", 2, 2**30, r"seq_lens\[2\] is 1073741824"),
        ("seq_lens", 2, -1, r"seq_lens\[2\] is -1"),
        ("query_start_loc", 3, 2**30, r"query_start_loc\[3\] is 1073741824"),
        ("query_start_loc", 3, 6, r"the new tokens\[2\] is 3"),
    ],
)
def test_a_wrong_value_spoils_its_own_sequence_alone(off_ascend, monkeypatch, name, index, value, message):
    given = CASE.arguments(off_ascend.device, off_ascend.backend)
    want = decode_attention(**given)
    given[name][index] = value
    torch.testing.assert_close(decode_attention(**given)[:3], want[:3])
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    with pytest.raises(ValueError, match=message):
        decode_attention(**given)


def test_starts_may_end_with_padding(off_ascend, monkeypatch):
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    given = CASE.arguments(off_ascend.device, off_ascend.backend)
    want = decode_attention(**given)
    given["query_start_loc"][3], want[3:] = -1, 0
    torch.testing.assert_close(decode_attention(**given), want)


def test_a_sequence_with_too_many_new_tokens_gives_zeros(off_ascend):
    given = CASE.arguments(off_ascend.device, off_ascend.backend)
    want = decode_attention(**given)
    given["query_start_loc"][3], want[3:] = 6, 0
    torch.testing.assert_close(decode_attention(**given), want)


def test_any_strides_will_do(off_ascend):
    given = CASE.arguments(off_ascend.device, off_ascend.backend)
    want = decode_attention(**given)
    given |= {name: spaced(given[name]) for name in ("q", "block_table", "seq_lens", "query_start_loc")}
    decode_attention(**given, out=(out := spaced(want + 1)))
    torch.testing.assert_close(out, want)


def test_torch_compile_traces_it_whole():
    given = CASE.arguments(CPU)
    assert_same(torch.compile(CASE.run, fullgraph=True, backend="aot_eager")(given), CASE.run(given))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"q": given["q"][:, :48]}, "q has 48 columns"),
        (lambda given: {"q": None}, "q must be a tensor"),
        (lambda given: {"kv_cache": given["kv_cache"].half()}, "kv_cache has dtype float16"),
        (lambda given: {"kv_cache": spaced(given["kv_cache"])}, "must be contiguous"),
        (lambda given: {"kv_cache": given["kv_cache"][:0]}, "must not be empty"),
        (lambda given: {"seq_lens": given["seq_lens"][:2]}, "query_start_loc has shape"),
        (lambda given: {"seq_lens": given["seq_lens"].repeat(86)}, "the number of sequences is 258"),
        (lambda given: {"block_table": given["block_table"][:, :0]}, "the width of block_table is 0"),
        (lambda given: {"max_query_len": 33}, "max_query_len is 33; expected 1 to 32"),
        (lambda given: {"scale": 0}, "scale is 0"),
        (lambda given: {"out": given["q"]}, "overlap"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(change, message):
    given = CASE.arguments(CPU)
    with pytest.raises(Unsupported, match=message):
        decode_attention(**given | change(given))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(40_000,), (9000, *range(4, 3000, 97))], ids=["one", "many"])
def test_a_graph_follows_long_sequences_as_they_change(gpu, lengths):
    case = AttentionCase("", lengths, 16, 2, 256, 1056, (4,))
    given = case.arguments(gpu.device)
    given["out"] = torch.empty_like(given["q"])
    graph, _ = captured(lambda: case.run(given))
    for divisor in (1, 3, 50):
        given["seq_lens"].copy_((given["seq_lens"] // divisor).clamp(min=4))
        graph.replay()
        case.compare(given, given["out"], case.expected(given))


@pytest.mark.gpu
def test_the_most_sequences_and_queries(gpu):
    replace(CASE, lengths=range(8, 8 + 256 * 3, 3), q_heads=16, size=256, block_size=272, new=(8,)).verify(gpu.device)
