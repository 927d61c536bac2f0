import copy
from dataclasses import replace

import pytest
import torch
from helpers import CPU, NAN, Work, assert_same, spaced
from hypothesis import given, settings
from hypothesis import strategies as st

from tilestep import ExpertWeights, fused_moe
from tilestep._runtime.plans import forget_plans
from tilestep.formats import int8 as int8_format
from tilestep.harness.cases import Mismatch
from tilestep.harness.families.moe.cases import MoeCase, copy_of, random_experts
from tilestep.moe import tiles
from tilestep.moe.tiles import max_token_tiles

CASE = MoeCase("", 6, 64, 48, 5, 3)
BATCH = ("x", "topk_ids", "topk_weights")


@pytest.fixture
def use_tiles(monkeypatch):
    """Changes some fields of the built-in tiles."""
    default = tiles.default_tiles

    def use(**changes):
        monkeypatch.setattr(tiles, "default_tiles", lambda *given: replace(default(*given), **changes))
        forget_plans()

    yield use
    forget_plans()


@pytest.mark.parametrize("format", ["int8", "float"])
@pytest.mark.parametrize("fault", ["gate and up exchanged", "one route dropped"])
def test_the_comparison_catches_a_wrong_result(where, format, fault):
    case = replace(CASE, format=format)
    arguments = case.arguments(where.device, where.backend)
    expected, right = case.expected(arguments), arguments["weights"]
    if fault == "one route dropped":
        arguments["topk_ids"][4, arguments["topk_weights"][4].argmin()] = -1
    else:
        scale = right.w13_scale.roll(48, 1) if right.quantized else None
        arguments["weights"] = ExpertWeights(right.w13.roll(48, 1), right.w2, scale, right.w2_scale)
    result = case.run(arguments)
    with pytest.raises(Mismatch):
        case.compare(arguments, result, expected)


@settings(max_examples=4)
@given(tokens=st.sampled_from([2, 9, 40, 130]), seed=st.integers(0, 99), odd=st.booleans())
def test_an_int8_token_has_the_same_bits_alone_and_in_any_batch(where, tokens, seed, odd):
    case = replace(
        CASE, tokens=tokens, shared=16, **({"hidden": 75, "intermediate": 21, "dtype": torch.float32} if odd else {})
    )
    arguments = case.arguments(where.device, where.backend, seed)
    together = case.run(arguments)
    for token in (0, seed % tokens, tokens - 1):
        alone = case.run({**arguments, **{name: arguments[name][token : token + 1] for name in BATCH}})
        assert_same(alone[0], together[token])


@pytest.mark.gpu
def test_real_sizes_give_the_same_bits_in_every_size_class(gpu):
    case = MoeCase("", 4096, 2048, 768, 64, 8, skew=1)
    arguments = case.arguments(gpu.device)
    together = case.run(arguments)
    case.compare(arguments, together, case.expected(arguments))
    for tokens in (1, 7, 16, 60, 128, 300):
        some = {**arguments, **{name: arguments[name][:tokens] for name in BATCH}}
        # Back to back, so that each call's kernels overlap those of the one before, on the same scratch.
        for out in [case.run(some) for _ in range(50)]:
            assert_same(out, together[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", [(2048, 1024), (2104, 1000), (40, 24)], ids=["whole lines", "split lines", "tiny"])
def test_dropping_scratch_from_the_cache_harms_no_result_and_no_later_tensor(gpu, use_tiles, sizes, dtype):
    case = MoeCase("", 256, *sizes, 16, 6, dtype, ragged=True, shared=256)
    arguments, results = case.arguments(gpu.device), []
    for discard in (0, 1):
        use_tiles(discard_from_l2=discard)
        with Work() as work:
            case.run(arguments)
        for _ in range(20):
            results.append(case.run(arguments))
            reused = torch.full((work.largest,), 7, dtype=torch.uint8, device=gpu.device)
            assert (reused == 7).all()
            del reused
    for result in results:
        assert_same(result, results[0])


@pytest.mark.parametrize("format", ["int8", "float"])
def test_a_tile_of_any_fullness_takes_a_product_that_holds_it(gpu_kernels, use_tiles, format):
    loads = [1, 16, 17, 32, 33, 64, 65, 129]
    case = MoeCase("", sum(loads), 32, 16, len(loads), 1, format=format)
    arguments = case.arguments(gpu_kernels.device, gpu_kernels.backend)
    arguments["topk_ids"] = gpu_kernels.ints([[expert] for expert, load in enumerate(loads) for _ in range(load)])
    use_tiles(block_m=128, max_halvings=3)
    case.compare(arguments, case.run(arguments), case.expected(arguments))


def test_quantisation_rounds_half_to_even(where):
    # With a peak of 127 the scale is 1. The gate is large, so silu is the identity, and up picks out one input.
    x = where.floats([[127, value] for value in (0.5, 1.5, 2.5, -2.5, -3.5)])
    w13, w2 = where.ints([[[1, 0], [0, 1]]], torch.int8), where.ints([[[1], [0]]], torch.int8)
    weights = ExpertWeights(w13, w2, where.floats([[1, 1]]), where.floats([[1 / 127, 1]]))
    out = fused_moe(x, weights, where.ints([[0]] * 5), where.floats([[1]] * 5), backend=where.backend)
    torch.testing.assert_close(out[:, 0], where.floats([0, 2, 2, -2, -4]))


@pytest.mark.parametrize("int8_dot", [False, True])
def test_long_int8_sums_are_exact(where, int8_dot, monkeypatch):
    if not int8_dot:
        monkeypatch.setattr(int8_format, "_has_int8_dot", lambda: False)
    # The up row climbs past 2**24 in odd steps and comes back to 127, which a running fp32 sum would miss.
    up = [127] * 4100 + [-127] * 4100 + [1]
    w13, w2 = (
        where.ints([[[0] * 8200 + [1], up]], torch.int8),
        torch.ones(1, 8201, 1, dtype=torch.int8, device=where.device),
    )
    weights = ExpertWeights(w13, w2, where.floats([[1, 1]]), where.floats([[1] * 8201]))
    out = fused_moe(
        where.floats([[127] * 8201]), weights, where.ints([[0]]), where.floats([[1]]), backend=where.backend
    )
    torch.testing.assert_close(out, torch.full_like(out, 127 * 127))


@pytest.mark.parametrize("format", ["int8", "float"])
def test_any_strides_give_the_same_result(where, format):
    case = replace(CASE, format=format, ragged=True, ranks=2)
    plain = case.arguments(where.device, where.backend)
    odd = {name: spaced(value) if isinstance(value, torch.Tensor) else value for name, value in plain.items()}
    weights, out = plain["weights"], spaced(torch.full_like(plain["x"], NAN))
    scales = (spaced(weights.w13_scale[..., None]), spaced(weights.w2_scale)) if weights.quantized else ()
    odd["weights"] = ExpertWeights(weights.w13.mT.contiguous().mT, spaced(weights.w2), *scales)
    assert case.run({**odd, "out": out}) is out
    case.compare(odd, out, case.expected(plain))


def test_experts_in_a_list_may_each_have_their_own_strides(where):
    arguments = CASE.arguments(where.device, where.backend)
    stacked = arguments["weights"]
    w13 = [spaced(expert, index + 1) for index, expert in enumerate(stacked.w13)]
    scales = [spaced(scale, index + 1) for index, scale in enumerate(stacked.w2_scale)]
    mixed = ExpertWeights(w13, stacked.w2, stacked.w13_scale, scales)
    assert_same(CASE.run({**arguments, "weights": mixed}), CASE.run(arguments))


@pytest.mark.parametrize("format", ["int8", "float"])
def test_the_shared_expert_may_differ_from_the_rest_in_quantisation(where, format):
    case = replace(CASE, format=format)
    arguments = case.arguments(where.device, where.backend)
    arguments["shared"] = random_experts(1, 64, 80, "float" if format == "int8" else "int8", where.device)
    CASE.compare(arguments, case.run(arguments), case.expected(arguments))


@pytest.mark.parametrize("format", ["int8", "float"])
def test_it_works_in_place(where, format):
    case = replace(CASE, format=format, shared=16)
    arguments = case.arguments(where.device, where.backend)
    expected = case.run(arguments)
    assert_same(case.run({**arguments, "out": arguments["x"]}), expected)


def test_autocast_and_autograd_change_nothing(where):
    case = replace(CASE, dtype=torch.float32, format="float")
    arguments = case.arguments(where.device, where.backend)
    expected = case.run(arguments)
    with torch.autocast(where.device.type, dtype=torch.bfloat16):
        got = case.run({**arguments, "x": arguments["x"].requires_grad_()})
    assert_same(got, expected)
    assert not got.requires_grad


def test_a_copy_of_listed_weights_uses_its_own_tensors(where):
    arguments = replace(CASE, listed=True).arguments(where.device, where.backend)
    expected, twin = CASE.run(arguments), copy.deepcopy(arguments["weights"])
    for expert in arguments["weights"].w2:
        expert.zero_()
    assert_same(CASE.run({**arguments, "weights": twin}), expected)


def test_wrapping_copies_nothing_and_quantising_is_symmetric_per_row():
    floats = copy_of(random_experts(3, 40, 24, "float", CPU, torch.float32))
    floats.w13[1, 2] = 0
    assert ExpertWeights(floats.w13, floats.w2).w13 is floats.w13
    int8 = ExpertWeights.quantize(floats.w13, floats.w2)
    assert_same(int8.w13_scale, (floats.w13.abs().amax(2).double() / 127).float())
    assert ((int8.w13 * int8.w13_scale[..., None] - floats.w13).abs() <= 0.5001 * int8.w13_scale[..., None]).all()
    assert_same(torch.stack(ExpertWeights.quantize(list(floats.w13), list(floats.w2)).w2), int8.w2)


@given(loads=st.lists(st.integers(0, 70), min_size=1, max_size=9), tile=st.sampled_from([8, 16, 64]))
def test_the_tile_list_has_room_for_any_routing(loads, tile):
    assert sum(-(-load // tile) for load in loads) <= max_token_tiles(sum(loads), len(loads), tile) <= sum(loads)


def test_torch_scratch_does_not_grow_with_the_number_of_experts():
    largest = []
    for experts in (8, 512):
        case = MoeCase("", 1024, 16, 8, experts, 2)
        arguments = case.arguments(CPU)
        with Work() as work:
            case.run(arguments)
        largest.append(work.largest)
    assert largest[1] <= largest[0]
