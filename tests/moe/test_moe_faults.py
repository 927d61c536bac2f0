"""Inputs on which MoE kernels have failed, on one rank."""

import pytest
import torch
from helpers import NAN, assert_same, captured
from ladder import Ladder

from tilestep import ExpertWeights, fused_moe
from tilestep.harness.families.moe.cases import copy_of


@pytest.mark.parametrize("padding", [-1, -9, 4, 2**31 - 1])
def test_a_padding_id_is_not_used_as_an_index(where, padding):
    ladder = Ladder(where)
    ladder.check(ladder.run([[2, padding], [padding, padding]], [[0.5, NAN], [1, 1]]), [1.5, 0])


def test_an_int64_id_is_not_narrowed_into_range(where):
    ladder = Ladder(where)
    ladder.check(ladder.run([[0, 0]], topk_ids=where.ints([[2**32, 1]], torch.int64)), [2])


@pytest.mark.parametrize("tokens", [1, 2, 3, 385, 513])
def test_every_row_is_written_when_all_go_to_one_expert(where, tokens):
    ladder = Ladder(where)
    ladder.check(ladder.run([[0]] * tokens), [1] * tokens)


def test_an_id_may_repeat_within_a_token(where):
    ladder, counts = Ladder(where), where.ints([9] * 4, torch.int64)
    ladder.check(ladder.run([[1] * 20], counts=counts), [40])
    assert counts.tolist() == [0, 20, 0, 0]


def test_a_zero_row_gives_exactly_zero(where):
    ladder = Ladder(where)
    for tiny in (0, 1e-42):
        assert not ladder.run([[0, 1]], x=torch.full_like(ladder.token, tiny)).any()
    ladder.weights.w13[:, :32] = 0
    assert not ladder.run([[0, 1]]).any()


@pytest.mark.parametrize("poison", [NAN, float("inf")])
def test_a_bad_token_shows_in_its_own_row_alone(where, poison):
    ladder = Ladder(where)
    x = ladder.token.repeat(3, 1)
    x[1, 5] = poison
    out = ladder.run([[0]] * 3, x=x, swiglu_limit=100.0)
    assert out[1].isnan().all()
    ladder.check(out[::2], [1, 1])


def test_the_expert_offset_does_not_wrap(where):
    ladder = Ladder(where, experts=3)
    near = ladder.weights
    far = ExpertWeights(where.far_apart(near.w13, 0), where.far_apart(near.w2, 0), near.w13_scale, near.w2_scale)
    ladder.check(ladder.run([[2]], weights=far), [3])


def test_the_shared_expert_is_counted_once(where):
    ladder = Ladder(where)
    mask = where.flags([True, False, True])
    ladder.check(ladder.run([[0], [0], [-1]], [[2.5]] * 3, shared=ladder.one, active_mask=mask), [3.5, 0, 1])


def test_the_expert_map_is_followed_and_its_wrong_entries_are_padding(where):
    ladder, counts = Ladder(where), where.ints([9] * 4, torch.int64)
    out = ladder.run([[0], [1], [2], [3], [4]], expert_map=where.ints([3, -1, 4, 0]), counts=counts)
    ladder.check(out, [4, 0, 0, 1, 0])
    assert counts.tolist() == [1, 0, 0, 1]


def test_a_balancer_can_copy_over_one_expert_of_a_list(where):
    ladder = Ladder(where)
    listed = copy_of(ladder.weights, listed=True)
    ladder.check(ladder.run([[1]], weights=listed), [2])
    listed.w2_scale[1].copy_(listed.w2_scale[3])
    ladder.check(ladder.run([[1]], weights=listed), [4])


def test_rebinding_a_listed_parameter_leaves_no_dangling_address(where):
    ladder = Ladder(where)
    w2 = [torch.nn.Parameter(expert.clone(), requires_grad=False) for expert in ladder.weights.w2]
    listed = ExpertWeights(ladder.weights.w13, w2, ladder.weights.w13_scale, ladder.weights.w2_scale)
    w2[1].data = torch.zeros_like(w2[1])
    ladder.check(ladder.run([[1]], weights=listed, swiglu_limit=1e39), [2])


@pytest.mark.gpu
def test_graphs_of_different_sizes_follow_their_routes_and_their_map(gpu):
    ladder, expert_map = Ladder(gpu), gpu.ints([0, 1, 2, 3])
    batches = [
        {**ladder.batch([[0]] * tokens), "weights": ladder.weights, "expert_map": expert_map}
        for tokens in (1, 8, 100, 600)
    ]
    graphs = [captured(lambda batch=batch: fused_moe(**batch)) for batch in batches]
    for turn in range(100):
        expert_map.copy_(gpu.ints([3, 2, 1, 0] if turn % 3 else [0, 1, 2, 3]))
        for batch, (graph, out) in zip(batches, graphs, strict=True):
            batch["topk_ids"].fill_(3 * (turn % 2))
            graph.replay()
            ladder.check(out, [4 if (turn % 2 == 1) != (turn % 3 > 0) else 1] * len(out))
            assert_same(out, fused_moe(**batch))


@pytest.mark.parametrize("tokens", [1, 9])
def test_an_fp16_gate_may_pass_fp16s_range(where, tokens):
    """The gates are -80,000 and 80,000. The first gives 0, and the second is capped at 7."""
    w13 = torch.tensor([-50.0, 50.0, 1 / 1600, 1 / 1600])[None, :, None].expand(1, 4, 16)
    weights = ExpertWeights(*(w.to(where.device, torch.float16).contiguous() for w in (w13, torch.ones(1, 16, 2))))
    x = torch.full((tokens, 16), 100, dtype=torch.float16, device=where.device)
    ids, factors = where.ints([[0]] * tokens), torch.ones(tokens, 1, device=where.device)
    out = fused_moe(x, weights, ids, factors, swiglu_limit=7, backend=where.backend)
    torch.testing.assert_close(out, torch.full_like(x, 6.9936), atol=0, rtol=2e-3)
