"""Each format through the public functions, against plain floats and on the inputs that peers got wrong."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import NAN, Work, assert_same, spaced

from tilestep import BackendError, ExpertWeights, fused_moe
from tilestep.formats import FORMATS
from tilestep.formats.fp8 import widen
from tilestep.harness.families.moe.cases import MoeCase

E4M3 = torch.float8_e4m3fn
NARROW = [name for name in FORMATS if name != "float"]
NEW = [name for name in NARROW if not FORMATS[name].runs_on_ascend]


@pytest.fixture
def place(where):
    if where.backend == "ascend":
        pytest.skip("Ascend serves float and int8 weights")
    return where


def floats(hidden=256, intermediate=128, experts=2, device="cpu"):
    torch.manual_seed(0)
    shapes = ((experts, 2 * intermediate, hidden), (experts, hidden, intermediate))
    return [(torch.randn(shape) * shape[2] ** -0.5).to(device, torch.bfloat16) for shape in shapes]


def one_expert(x, weights, place, **options):
    ids, ones = torch.zeros_like(x[:, :1], dtype=torch.int32), torch.ones_like(x[:, :1])
    return fused_moe(x, weights, ids, ones, backend=place.backend, **options)


def error_from_dequantized(weights, place, tokens=4):
    """The relative error of expert 0, against float64 with activations that are not quantised."""
    x = torch.randn(tokens, weights.hidden_size, generator=torch.Generator().manual_seed(1))
    x, (w13, w2) = x.to(place.device, torch.bfloat16), (bank[0].double() for bank in weights.dequantize())
    gate, up = F.linear(x.double(), w13).chunk(2, 1)
    want = F.linear(F.silu(gate) * up, w2)
    return (one_expert(x, weights, place) - want).norm() / want.norm()


@pytest.mark.parametrize("format", NEW)
def test_the_result_is_within_its_bound_of_the_dequantised_weights(format, place):
    weights = ExpertWeights.quantize(*floats(device=place.device), format)
    assert error_from_dequantized(weights, place) < (0.06 if FORMATS[format].inputs else 0.01)


@pytest.mark.parametrize(
    ("format", "options", "error", "bits"),
    [
        ("w8a8", {}, 0.008, 8.2),
        ("fp8", {}, 0.028, 8.2),
        ("fp8_block", {"block_shape": (32, 64)}, 0.028, 8.02),
        ("w8a16", {}, 0.008, 8.2),
        ("int8_group_w8a16", {"group_size": 32}, 0.006, 9),
        ("fp8_w8a16", {}, 0.028, 8.2),
        ("fp8_block_w8a16", {"block_shape": (32, 64)}, 0.028, 8.02),
        ("int4", {}, 0.112, 4.125),
        ("int4", {"group_size": 32, "symmetric": False}, 0.083, 4.75),
        ("int4", {"group_size": -1}, 0.12, 4.1),
        ("mxfp4", {}, 0.115, 4.25),
        ("nvfp4", {}, 0.097, 4.7),
    ],
)
def test_quantising_loses_no_more_than_the_format_must(format, options, error, bits):
    banks = floats()
    weights = ExpertWeights.quantize(*banks, format, **options)
    assert weights.quantized and 8 * weights.nbytes <= bits * sum(bank.numel() for bank in banks)
    for got, want in zip(weights.dequantize(), banks, strict=True):
        assert (got - want).norm() < error * want.float().norm()


@pytest.mark.parametrize("format", NARROW)
def test_zeros_stay_zeros_and_interleaved_rows_come_back_in_halves(format):
    w13, w2 = floats(96, 40)
    w13[0], w2[:, :, :16] = 0, 0
    plain = ExpertWeights.quantize(w13, w2, format).dequantize()
    assert not plain[0][0].any() and not plain[1][:, :, :16].any()
    alternating = w13.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    assert_same(ExpertWeights.quantize(alternating, w2, format, interleaved=True).dequantize(), plain)


@pytest.mark.parametrize("format", FORMATS)
def test_copies_and_compiled_calls_keep_the_whole_layer(format):
    case = MoeCase("", 3, 64, 32, 2, 2, format=format, biased=True, interleaved=True, shared=32, shared_weighted=True)
    arguments = case.arguments(torch.device("cpu"))
    weights, want = arguments["weights"], fused_moe(**arguments)
    torch.save(weights, file := io.BytesIO())
    for other in (
        copy.deepcopy(weights),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        weights.to("cpu"),
    ):
        assert other.format == format
        assert_same(fused_moe(**{**arguments, "weights": other}), want)
    assert weights.to("cpu").w13 is weights.w13 and weights.to("meta").w2_bias.is_meta
    torch._dynamo.reset()
    assert_same(torch.compile(fused_moe, fullgraph=True, backend="aot_eager")(**arguments), want)


def test_fp8_blocks_can_be_wrapped_inside_a_compiled_function():
    weights, x = ExpertWeights.quantize(*floats(), "fp8_block"), torch.randn(2, 256)
    routes = torch.zeros(2, 1, dtype=torch.int64), torch.ones(2, 1)

    def layer(*banks):
        return fused_moe(x, ExpertWeights(*banks, block_shape=(128, 128), w2_bias=torch.ones(2, 256)), *routes)

    banks = weights.w13, weights.w2, weights.w13_scale, weights.w2_scale
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(*banks), layer(*banks))


@pytest.mark.parametrize(("intermediate", "side"), [(192, 128), (320, 128), (96, 64)])
def test_a_shard_that_cuts_a_block_scales_gate_and_up_apart(intermediate, side, place):
    """All codes are 1 and x is one-hot, so each hidden value is its gate's scale times its up's."""
    blocks, ones = -(-intermediate // side), torch.ones(1, 2 * intermediate, 160, device=place.device).to(E4M3)
    scales = torch.zeros(1, 2 * blocks, -(-160 // side), device=place.device)
    scales[0, :, -1] = 0.75 * torch.arange(1, 2 * blocks + 1)  # No powers of two.
    w2 = F.one_hot(torch.arange(160) * (intermediate - 1) // 159, intermediate)[None].to(place.device, E4M3)
    weights = ExpertWeights(ones, w2, scales, scales.new_ones(1, scales.shape[2], blocks), block_shape=(side, side))
    x = F.one_hot(place.ints([159], torch.int64)).float()
    block = torch.arange(160, device=place.device) * (intermediate - 1) // 159 // side
    want = (0.75 * (block + 1)) ** 2 * 0.75 * (blocks + block + 1)
    torch.testing.assert_close(one_expert(x, weights, place, activation="relu2")[0], want, rtol=1e-3, atol=0)


@pytest.mark.parametrize("format", NEW)
def test_nan_in_a_tiles_other_rows_and_past_the_weights_poisons_nothing(format, place):
    def among_nan(bank):
        room = torch.full((*bank.shape[:-1], bank.shape[-1] + 64), -1, dtype=torch.int64, device=bank.device)
        room = room.view(torch.uint8)[..., : room.shape[-1] * bank.itemsize].view(bank.dtype)
        return room[..., : bank.shape[-1]].copy_(bank)

    weights = ExpertWeights.quantize(*floats(2880, 32, 1, place.device), format)
    x = torch.randn(3, 2880, device=place.device, dtype=torch.bfloat16)
    want = one_expert(x[1:2], weights, place)
    x[0], x[2, 7] = NAN, torch.inf
    got = one_expert(x, weights._map(among_nan), place)
    assert want.isfinite().all() and got[[0, 2]].isnan().all()
    torch.testing.assert_close(got[1:2], want, rtol=0, atol=0.02 * want.abs().max().item())


@pytest.mark.parametrize("format", NEW)
def test_any_strides_give_the_same_result(format, place):
    weights = ExpertWeights.quantize(*floats(96, 64, 1, place.device), format, group_size=32, block_shape=(32, 32))
    x = torch.randn(2, 96, device=place.device, dtype=torch.bfloat16)
    for strided in (weights._map(spaced), weights._map(lambda bank: bank.mT.contiguous().mT)):
        torch.testing.assert_close(one_expert(x, strided, place), one_expert(x, weights, place), rtol=0.02, atol=0.01)


def test_mxfp4_takes_another_exponent_in_every_block(place):
    torch.manual_seed(0)
    tensors = {}
    for name, n, k, low in (("gate_up_proj", 128, 352, 60), ("down_proj", 352, 64, 110)):
        tensors[f"{name}_blocks"] = torch.randint(256, (1, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = (torch.rand(1, n, 1) * (120 - low) + low + torch.rand(1, n, k // 32) * 4).byte()
    assert error_from_dequantized(ExpertWeights.from_checkpoint(tensors).to(place.device), place) < 0.01


def test_mxfp4_takes_scales_up_to_2_to_the_33_and_refuses_larger_ones(place):
    torch.manual_seed(0)
    tensors = {}
    for name, n, k, byte in (("gate_up_proj", 64, 96, 120), ("down_proj", 96, 32, 160)):
        tensors[f"{name}_blocks"] = torch.randint(256, (1, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((1, n, k // 32), byte, dtype=torch.uint8)
    assert error_from_dequantized(ExpertWeights.from_checkpoint(tensors).to(place.device), place) < 0.01
    for byte, message in ((161, r"down_proj has a scale of 1.72e\+10.*below 2\*\*34"), (255, "stands for NaN")):
        tensors["down_proj_scales"][0, 5] = byte
        with pytest.raises(ValueError, match=message):
            ExpertWeights.from_checkpoint(tensors)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_quantising_refuses_a_scale_that_the_kernels_would_overflow(format):
    w13, w2 = floats()
    with pytest.raises(ValueError, match=f"w2 has a scale of .*{format} weights are served only with scales below"):
        ExpertWeights.quantize(w13, w2 * 2.0**40, format)


@pytest.mark.parametrize("tokens", [2, 9])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", [name for name in FORMATS if name.endswith("w8a16")])
def test_an_outlier_channel_costs_weight_only_formats_nothing(format, dtype, tokens, place):
    """The outlier meets zeros, so it only sets the scale by which 8-bit activations would be rounded."""
    w13, w2 = floats(experts=1, device=place.device)
    w13[:, :, 7] = 0
    weights, x = ExpertWeights.quantize(w13, w2, format), torch.randn(tokens, 256).to(place.device, dtype)
    x[:, 7] = 1000
    w13, w2 = (bank[0].double() for bank in weights.dequantize())
    gate, up = F.linear(x.double(), w13).chunk(2, 1)
    want = F.linear(F.silu(gate) * up, w2)
    assert (one_expert(x, weights, place) - want).norm() < torch.finfo(dtype).eps * want.norm()


@pytest.mark.parametrize("format", ["int8_group_w8a16 16", "fp8_block_w8a16 64 32"])
def test_weight_only_scales_follow_interleaved_rows_and_a_short_last_group(format, place):
    MoeCase("", 5, 72, 40, 2, 1, format=format, interleaved=True).verify(place.device, place.backend)


@pytest.mark.parametrize("exponent", [-40, 24])
def test_int4_takes_scales_far_from_1(exponent, place):
    w13, w2 = floats(device=place.device)
    assert error_from_dequantized(ExpertWeights.quantize(w13, w2 * 2.0**exponent, "int4"), place) < 0.01


@pytest.mark.parametrize("format", ["fp8", "fp8_block 64 32"])
def test_fp8_activations_are_rounded_exactly_as_defined(format, place):
    if place.device.type == "cuda" and place.backend == "triton":
        pytest.skip("the card's FP8 sums are not exact")
    case = MoeCase("", 9, 160, 96, 2, 1, torch.float32, format)
    arguments = case.arguments(place.device, place.backend)
    arguments["x"] *= torch.randint_like(arguments["x"], -18, 1).exp2()  # This reaches e4m3's subnormals.
    want = case.expected(arguments)[0]
    assert ((case.run(arguments) - want).norm(dim=1) / want.norm(dim=1)).median() < 1e-5


def test_every_e4m3_code_is_widened_as_pytorch_does():
    codes = torch.arange(256, dtype=torch.uint8).view(E4M3)
    finite = ~codes.float().isnan()
    assert_same(widen(codes, torch.float32)[finite], codes.float()[finite])
    assert widen(codes, torch.float32)[~finite].isnan().all()


def test_each_expert_takes_its_own_format_and_the_shared_one_its_weight(place):
    routed = ExpertWeights.quantize(*floats(64, 32, 1, place.device), "int4", group_size=32)
    x, factors = torch.randn(5, 64, device=place.device).bfloat16(), place.floats([0.25, 0, -2, 1, 3])
    for format in ("float", "fp8_block"):
        shared = ExpertWeights.quantize(*floats(64, 48, 1, place.device), format)
        want = one_expert(x, routed, place).float() + factors[:, None] * one_expert(x, shared, place)
        got = one_expert(x, routed, place, shared=shared, shared_weight=factors)
        torch.testing.assert_close(got.float(), want, rtol=2**-7, atol=0)


@pytest.mark.parametrize("format", NEW)
def test_the_torch_back_end_widens_one_matrix_at_a_time(format):
    weights = ExpertWeights.quantize(*floats(experts=16), format)
    with Work() as work:
        fused_moe(torch.randn(1, 256), weights, torch.arange(16)[None], torch.ones(1, 16))
    assert work.largest <= 4 * 256 * 256


@pytest.mark.interpreter
@pytest.mark.parametrize("format", ["int4", "int8_w8a16"])
def test_ascend_refuses_before_it_writes(format):
    weights, out = ExpertWeights.quantize(*floats(), format), torch.zeros(1, 256)
    with pytest.raises(BackendError, match=f"does not serve {format}"):
        fused_moe(out + 1, weights, torch.tensor([[0]]), torch.ones(1, 1), out=out, backend="ascend")
    assert not out.any()


W13, W2 = floats(192, 192, 1)
CODES = W13.to(E4M3), W2.to(E4M3)
UNGATED = ExpertWeights(W13[:, :192], W2, gated=False)
BATCH = W2[0, :2], UNGATED, torch.tensor([[0], [0]]), torch.ones(2, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ExpertWeights(*CODES), "w13_scale is None; with fp8 weights"),
        (
            lambda: ExpertWeights(*CODES, torch.ones(1, 3, 2), torch.ones(1, 2, 2), block_shape=(128, 128)),
            r"w13_scale has shape \[1, 3, 2\]; expected \[1, 4, 2\]",
        ),
        (lambda: ExpertWeights(*CODES, block_shape=(16, 128)), "block_shape is"),
        (lambda: ExpertWeights(W13, W2, block_shape=(128, 128)), "block_shape is given; with float weights"),
        (lambda: ExpertWeights(W13, W2, w2_bias=torch.ones(1, 384)), "w2_bias has shape"),
        (lambda: ExpertWeights(W13, W2, gated=False), "w2 has shape"),
        (lambda: ExpertWeights(UNGATED.w13, W2, gated=False, interleaved=True), "interleaved is True"),
        (lambda: ExpertWeights.quantize(W13, W2, "int3"), "format is 'int3'; expected one of"),
        (lambda: ExpertWeights.quantize(W13, W2, "int4", group_size=24), "group_size is 24"),
        (lambda: fused_moe(*BATCH, activation="swigluoai"), "'swigluoai', which needs gated experts"),
        (lambda: fused_moe(*BATCH, swiglu_limit=3), "swiglu_limit is 3, which needs gated experts"),
        (lambda: fused_moe(*BATCH, shared_weight=torch.ones(2)), "there is no shared expert"),
        (lambda: fused_moe(*BATCH, shared=UNGATED, shared_weight=torch.ones(3)), "shared_weight has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("name", NEW)
def test_full_tiles_over_long_rows_match_the_oracle(gpu, name):
    """Here a matrix instruction runs long enough to meet the next step's loads."""
    MoeCase("", 2048, 2048, 512, 8, 2, format=name, skew=1).verify(gpu.device, gpu.backend)
