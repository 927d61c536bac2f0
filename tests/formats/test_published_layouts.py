"""Each method of vLLM's and transformers' lists, and the layouts that no installed library writes for us.

The writers here draw random codes and scales, and say in plain arithmetic what they stand for.
"""

import copy
import random
from functools import partial

import pytest
import torch
from layers import NAMES, assert_reads, written_layer

from tilestep import ExpertWeights, Projection
from tilestep.formats.schemes import METHODS, read_quantization

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
PREFIX = "model.layers.3.mlp.experts"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def words(codes, bits=4, order=None, less=0):
    """int32 words along the last axis, lowest field first. `less` is subtracted from each whole word."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits)) % 2**bits
    fields = fields[..., order] if order else fields
    return ((fields << torch.arange(0, 32, bits)).sum(-1) - less).to(torch.int32)


def spread(grid, rows, columns, like):
    return grid.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: like.shape[0], : like.shape[1]]


def integers(weight, size, symmetric, bits=4):
    (n, k), levels = weight.shape, 2**bits
    codes, scales = torch.randint(levels, (n, k)), (torch.rand(n, k // size) + 0.5).half()
    zeros = torch.full(scales.shape, levels // 2) if symmetric else torch.randint(levels, scales.shape)
    return codes, scales, zeros, (codes - spread(zeros, 1, size, codes)) * spread(scales.float(), 1, size, codes)


def gptq(weight, size=32, symmetric=True, bits=4, version=1):
    codes, scales, zeros, meant = integers(weight, size, symmetric, bits)
    less = {4: 0x11111111, 8: 0x01010101}[bits] * (version == 1)
    return {"qweight": words(codes, bits).t(), "scales": scales.t(), "qzeros": words(zeros.t(), bits, less=less)}, meant


def awq(weight, names=("qweight", "scales", "qzeros"), order=AWQ_ORDER, signed=False):
    codes, scales, zeros, meant = integers(weight, 32, signed)
    codes, zeros = (words(each.t() - 8 * signed, order=order) for each in (codes, zeros))
    return dict(zip(names, (codes, scales.t(), zeros), strict=True)), meant


def w4afp8(weight):
    codes, scales, _, meant = integers(weight, 128, True)
    return {
        "weight": words(codes - 8).view(torch.int8),
        "weight_scale_inv": scales,
        "input_scale": scales[0, :1],
    }, meant


def eight_bit(weight, dtype=E4M3, block=(1, 9999), name="weight_scale", factor=1):
    codes = torch.randint(-127, 128, weight.shape).to(dtype)
    scales = torch.rand(-(-weight.shape[0] // block[0]), -(-weight.shape[1] // block[1])) + 0.5
    stored = scales.flatten() * factor if factor != 1 else scales
    return {"weight": codes, name: stored}, codes.float() * spread(scales, block[0], min(block[1], 256), codes)


def mxfp4(weight, names=("weight", "weight_scale"), dtypes=(torch.uint8, torch.uint8)):
    codes, powers = torch.randint(16, weight.shape), torch.randint(-9, 3, (len(weight), weight.shape[1] // 32))
    scales = (powers + 127).byte().view(dtypes[1]) if dtypes[1].itemsize == 1 else 2.0**powers
    stored = dict(zip(names, (words(codes).view(dtypes[0]), scales), strict=True))
    return stored, E2M1[codes] * spread(2.0**powers, 1, 32, codes)


def nvfp4(weight, divided=False):
    codes, second = torch.randint(16, weight.shape), torch.rand(1) + 2
    scales = torch.randint(1, 99, (len(weight), weight.shape[1] // 16)).to(E4M3)
    names = (
        ("weight_packed", "weight_scale", "weight_global_scale")
        if divided
        else ("weight", "weight_scale", "weight_scale_2")
    )
    meant = E2M1[codes] * spread(scales.float(), 1, 16, codes)
    stored = dict(zip(names, (words(codes).view(torch.uint8), scales, second), strict=True))
    return stored, meant / second if divided else meant * second


def floats(weight):
    return {"weight": weight}, weight


def quark(weight, inputs=None, order="reorder"):
    return {"export": {"pack_method": order}, "global_quant_config": {"weight": weight, "input_tensors": inputs}}


int8 = partial(eight_bit, dtype=torch.int8)
fp8_blocks = partial(eight_bit, block=(128, 128), name="weight_scale_inv")
deepseek = partial(mxfp4, names=("weight", "scale"), dtypes=(torch.int8, torch.float8_e8m0fnu))
quark_int4 = partial(awq, names=("weight", "weight_scale", "weight_zero_point"))
BY_CHANNEL, BY_32 = {"qscheme": "per_channel", "ch_axis": 0}, {"qscheme": "per_group", "group_size": 32}
QUARK_NVFP4 = [{"dtype": "fp4", **BY_32, "group_size": 16}, {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}]
QUARK_BLOCKS = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}
ONLINE = "online experts_int8 fp8_per_tensor fp8_per_block fp8_per_channel int8_per_channel_weight_only"
ONLINE += " nvfp4_per_token nvfp4_weight_only"
# The spellings of quant_method, the rest of the config, a writer, and our format.
SERVED = [
    ("fp8 FP8 deepseek_v4_fp8", FP8 | {"expert_dtype": "fp8"}, fp8_blocks, "fp8_block"),
    ("fp8", FP8, partial(fp8_blocks, name="scale"), "fp8_block"),
    ("fp8 fbgemm_fp8", {}, eight_bit, "fp8"),
    ("fp8", FP8 | {"activation_scheme": "none"}, fp8_blocks, "fp8_block_w8a16"),
    ("fp8 deepseek_v4_fp8", FP8, deepseek, "mxfp4"),
    ("fp8", FP8 | {"expert_dtype": "fp4"}, partial(deepseek, dtypes=(torch.int8, torch.float32)), "mxfp4"),
    ("fp8", FP8 | {"store_dtype": "mxfp4"}, mxfp4, "mxfp4"),
    ("fp8 deepseek_v4_fp8", FP8 | {"moe_quant_algo": "NVFP4", "ignore": ["mtp.*"]}, nvfp4, "nvfp4"),
    ("fp8", FP8 | {"moe_quant_algo": "NVFP4", "ignore": ["*layers.3.*"]}, deepseek, "mxfp4"),
    ("mxfp8", {"moe_quant_algo": "NVFP4"}, partial(nvfp4, divided=True), "nvfp4"),
    ("w4afp8", {}, w4afp8, "int4"),
    ("gptq auto_gptq gptq_marlin moe_wna16 auto-round auto_round inc", GPTQ, gptq, "int4"),
    ("gptq auto-round", GPTQ | {"bits": 8}, partial(gptq, bits=8), "int8_group_w8a16"),
    ("awq auto_awq awq_marlin moe_wna16", {"bits": 4, "group_size": 32, "zero_point": True}, awq, "int4"),
    ("auto-round", {"group_size": 32, "packing_format": "auto_round:auto_awq"}, awq, "int4"),
    ("auto-round", {"bits": 8, "data_type": "fp", "group_size": [128, 128], "act_bits": 8}, fp8_blocks, "fp8_block"),
    ("auto-round", {"data_type": "mx_fp"}, partial(mxfp4, names=("weight_packed", "weight_scale")), "mxfp4"),
    ("compressed-tensors compressed_tensors", {"config_groups": {"W8A8": ["Linear"]}}, int8, "int8"),
    ("compressed-tensors", {"config_groups": {"NVFP4": ["Linear"]}}, partial(nvfp4, divided=True), "nvfp4"),
    ("modelopt modelopt_fp4 nvfp4", {"quant_algo": "NVFP4"}, nvfp4, "nvfp4"),
    ("modelopt", {"quant_algo": "W8A16_FP8"}, eight_bit, "fp8_w8a16"),
    ("modelopt", {"quant_algo": "W4A8_MXFP4_FP8"}, mxfp4, "mxfp4"),
    (
        "modelopt modelopt_int8",
        {"quant_algo": "INT8_PB_WO", "group_size": 64},
        partial(int8, block=(1, 64)),
        "int8_group_w8a16",
    ),
    (
        "modelopt modelopt_mixed",
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {PREFIX: {"quant_algo": "FP8_BLOCK_SCALES"}}},
        fp8_blocks,
        "fp8_block",
    ),
    ("mxfp4 gpt_oss_mxfp4", {}, mxfp4, "mxfp4"),
    ("quark", quark({"dtype": "fp8_e4m3", **BY_CHANNEL}, {"dtype": "fp8_e4m3"}), eight_bit, "fp8"),
    ("quark", quark(QUARK_BLOCKS, {"dtype": "fp8_e4m3"}), partial(eight_bit, block=(128, 128)), "fp8_block"),
    ("quark", quark({"dtype": "int8", **BY_CHANNEL}), int8, "int8_w8a16"),
    ("quark", quark({"dtype": "uint4", **BY_32}), quark_int4, "int4"),
    ("quark", quark({"dtype": "int4", **BY_32}, order="order"), partial(quark_int4, order=None, signed=True), "int4"),
    ("quark", quark({"dtype": "fp4", **BY_32}), mxfp4, "mxfp4"),
    ("quark", quark(QUARK_NVFP4), nvfp4, "nvfp4"),
    ("bitsandbytes bitsandbytes_8bit", {"load_in_8bit": True}, partial(int8, name="SCB", factor=127), "int8_w8a16"),
    (ONLINE, {}, floats, "float"),
]
REFUSED = "humming torchao inkling2 lut_b_moe mxfp4_hadamard32 mxfp8 modelopt_mxfp8 bitsandbytes bitsandbytes_4bit aqlm"
REFUSED += " vptq quanto eetq higgs hqq gguf bitnet spqr fp_quant nvfp4 metal fouroversix sinq gemma"


@pytest.mark.parametrize(
    ("method", "config", "write", "format"),
    [(method, *rest) for methods, *rest in SERVED for method in methods.split()],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_method_that_stores_one_of_our_layouts_loads(method, config, write, format):
    (tensors, w13, w2), config = written_layer(write), config | {"quant_method": method}
    for prefix in (PREFIX, None):
        weights = ExpertWeights.from_checkpoint(tensors, config, prefix=prefix)
        assert weights.format == format
        torch.testing.assert_close(weights.dequantize(), (w13, w2), rtol=1e-6, atol=0)
    down = {name.removeprefix("0.down_proj."): t for name, t in tensors.items() if name.startswith("0.down_proj.")}
    for prefix in (f"{PREFIX}.0.down_proj", None):
        projection = Projection.from_checkpoint(down, config, prefix=prefix)
        assert projection.format == format
        torch.testing.assert_close(projection.dequantize(), w2[0], rtol=1e-6, atol=0)


@pytest.mark.parametrize("method", REFUSED.split())
def test_any_other_method_is_refused_by_name(method):
    with pytest.raises(ValueError, match=f"'{method.removeprefix('modelopt_')}', which is not served"):
        ExpertWeights.from_checkpoint(written_layer(eight_bit)[0], {"quant_method": method}, prefix=PREFIX)


def test_the_two_tests_above_cover_transformers_list_and_ours():
    methods = pytest.importorskip("transformers.quantizers.auto").AUTO_QUANTIZER_MAPPING
    tested = {name.replace("-", "_") for names in (REFUSED, *(row[0] for row in SERVED)) for name in names.split()}
    assert {name.replace("-", "_").removeprefix("intel/") for name in (*methods, *METHODS)} <= tested


@pytest.mark.parametrize("scales", ["scale", "weight_scale"])
def test_pairs_of_e2m1_in_int8_are_not_taken_for_int8_without_a_config(scales):
    assert_reads(written_layer(partial(deepseek, names=("weight", scales))), None, "mxfp4")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("sym", [False, None, True])
def test_gptq_goes_by_its_stored_zero_points_and_a_0_borrows_from_the_next(version, sym):
    config = GPTQ | {"sym": sym, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    assert_reads(written_layer(partial(gptq, symmetric=False, version=version)), config, "int4")
    weights = assert_reads(written_layer(partial(gptq, version=version)), config, "int4")
    assert weights._format.zero_points == (sym is False)


@pytest.mark.parametrize("filler", [0, -1, 0x77777777])
def test_a_symmetric_layers_zero_points_may_be_any_one_value(filler):
    tensors, w13, w2 = written_layer(gptq)
    filled = {name: torch.full_like(t, filler) if name.endswith("qzeros") else t for name, t in tensors.items()}
    assert_reads((filled, w13, w2), GPTQ, "int4")


def test_rules_that_the_tensors_cannot_settle_need_the_prefix():
    """The same int8 tensors are W8A8 under one group, and weight-only under the other."""
    weights = {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": True}
    groups = {
        "a": {"targets": [r"re:.*layers\.0\."], "weights": weights},
        "b": {"targets": ["Linear"], "weights": weights, "input_activations": {**weights, "strategy": "token"}},
    }
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    names = [f"0.{projection}_proj" for projection in ("gate", "up", "down")]
    parts = {"weight": torch.ones(32, 32, dtype=torch.int8), "weight_scale": torch.ones(32, 1)}
    tensors = {f"{name}.{part}": tensor for name in names for part, tensor in parts.items()}
    with pytest.raises(ValueError, match="pass prefix"):
        ExpertWeights.from_checkpoint(tensors, config)
    loaded = [ExpertWeights.from_checkpoint(tensors, config, prefix=f"model.layers.{n}.mlp.experts") for n in (0, 1)]
    assert [each.format for each in loaded] == ["int8_w8a16", "int8"]


def test_bitsandbytes_may_leave_out_its_name():
    assert read_quantization({"load_in_8bit": True}).default.weight_format().name == "int8_w8a16"


def test_an_override_gives_its_scheme_and_needs_the_prefix_only_if_it_matters():
    config = GPTQ | {"dynamic": {"+:.*experts.*": {"sym": False}, "+:.*mlp.*": {"bits": 2}, "-:.*layers.0": {}}}
    tensors, w13, w2 = written_layer(partial(gptq, symmetric=False))
    torch.testing.assert_close(ExpertWeights.from_checkpoint(tensors, config, prefix=PREFIX).dequantize(), (w13, w2))
    assert_reads(written_layer(gptq), config, "int4")
    assert_reads((tensors, w13, w2), config, "int4")  # The stored zero points settle it.
    for prefix, message in [
        ("model.layers.0.mlp.experts", "leaves model.layers.0.mlp.experts.0.gate_proj in floats"),
        ("model.layers.1.mlp.others", "bits 2"),
        ("", "prefix is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            ExpertWeights.from_checkpoint(tensors, config, prefix=prefix)


@pytest.mark.parametrize("changes", [{"sym": None}, {"sym": False}, {"dynamic": {".*experts": {"sym": False}}}])
def test_asymmetric_8_bit_gptq_is_never_read_as_symmetric(changes):
    tensors = written_layer(partial(gptq, symmetric=False, bits=8))[0]
    with pytest.raises(ValueError, match="symmetric"):
        ExpertWeights.from_checkpoint(tensors, GPTQ | {"bits": 8} | changes)


def test_projections_with_their_own_groups_and_zero_points_share_the_finest_format():
    options = iter([(128, True), (128, True), (64, True), (128, False), (128, True), (32, True)])
    tensors, w13, w2 = written_layer(lambda weight: gptq(weight, *next(options)))
    dynamic = {r".*\.1\.gate": {"sym": False}, r".*\.1\.down": {"group_size": 32}, ".*down": {"group_size": 64}}
    weights = ExpertWeights.from_checkpoint(tensors, GPTQ | {"group_size": 128, "dynamic": dynamic}, prefix=PREFIX)
    assert weights._format.key == "int4 32 1"
    torch.testing.assert_close(weights.dequantize(), (w13, w2), rtol=0, atol=0)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("apart", [False, True], ids=["a grid over both halves", "a grid for each"])
@pytest.mark.parametrize("intermediate", [48, 96, 128, 160, 192, 200, 136, 320])
def test_a_fused_grid_of_blocks_is_read_rightly_or_refused(intermediate, apart, stacked):
    tensors, w13, w2 = written_layer(fp8_blocks, 256, intermediate, 1)
    fused = {part: [tensors.pop(f"0.{name}.{part}") for name in NAMES[:2]] for part in ("weight", "weight_scale_inv")}
    fused, meant = ({part: torch.cat(two) for part, two in fused.items()}, w13[0]) if apart else fp8_blocks(w13[0])
    tensors |= {f"0.gate_up_proj.{part}": tensor for part, tensor in fused.items()}
    if stacked:
        tensors = {name[2:].replace(".weight", ""): tensor[None] for name, tensor in tensors.items()}
    if intermediate in (96, 200) or (intermediate == 136 and not apart):
        with pytest.raises(
            ValueError, match=r"(is ambiguous|runs over gate and up).*store gate_proj and up_proj apart"
        ):
            ExpertWeights.from_checkpoint(tensors, FP8)
    else:
        assert_reads((tensors, meant[None], w2), FP8, "fp8_block")


@pytest.mark.parametrize("block", [(128, 128), (1, 9999)])
def test_transposed_stacks_have_transposed_scales(block):
    tensors, w13, w2 = written_layer(partial(eight_bit, block=block), 256, 128, 1)
    stacks = {}
    for part, suffix in (("weight", ""), ("weight_scale", "_scale")):
        stacks[f"gate_up_proj{suffix}"] = torch.cat([tensors[f"0.{name}.{part}"] for name in NAMES[:2]]).t()[None]
        stacks[f"down_proj{suffix}"] = tensors[f"0.down_proj.{part}"].t()[None]
    if block[0] == 1:  # FBGEMM leaves this one as it is.
        stacks["down_proj_scale"] = stacks["down_proj_scale"].mT
    config = {"quant_method": "fbgemm_fp8"} if block[0] == 1 else FP8
    assert_reads((stacks, w13, w2), config, "fp8" if block[0] == 1 else "fp8_block")


@pytest.mark.parametrize(
    ("config", "kept", "quantized"),
    [
        (FP8 | {"modules_to_not_convert": ["gate", "model.layers.1"]}, "layers.1.mlp", "layers.10.mlp"),
        (FP8 | {"ignored_layers": [r"model.layers.[0-2].mlp"]}, "layers.2.mlp", "layers.20.mlp"),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.experts.7.up_proj"]]}, "layers.1.other", "layers.1.mlp"),
        (GPTQ | {"quant_method": "auto-round", "block_name_to_quantize": "model.layers"}, "mtp.0.mlp", "layers.1.mlp"),
        ({"quant_algo": "FP8", "exclude_modules": ["model.layers.1.*", "*.gate"]}, "layers.1.mlp", "layers.10.mlp"),
        (
            {"quant_method": "quark", **quark({"dtype": "fp4", **BY_32}), "exclude": ["*.1.mlp.*", "re:.*gate$"]},
            "layers.1.mlp",
            "layers.11.mlp",
        ),
    ],
)
def test_a_list_of_modules_leaves_just_those_in_floats(config, kept, quantized):
    schemes = [read_quantization(config).scheme_of(f"model.{name}.experts.0.gate_proj") for name in (kept, quantized)]
    assert [scheme.codes == "float" for scheme in schemes] == [True, False]


def test_quark_puts_a_modules_own_name_before_patterns_and_matches_whole_names():
    """The same tensors fit both schemes, so the wrong one would change the activations with no error."""
    w8a8 = {"weight": {"dtype": "int8", **BY_CHANNEL}, "input_tensors": {"dtype": "int8"}}
    named = {f"{PREFIX}.{expert}.{name}": {"weight": w8a8["weight"]} for expert in range(2) for name in NAMES}
    rules = {"*.3.mlp.*": w8a8, "*.4.mlp.*": w8a8, "*.mlp": w8a8, "model.layers.5": w8a8, **named}
    config = {"quant_method": "quark", **quark(w8a8["weight"]), "layer_quant_config": rules}
    tensors = written_layer(int8, experts=2)[0]
    loaded = [ExpertWeights.from_checkpoint(tensors, config, prefix=f"model.layers.{n}.mlp.experts") for n in (3, 4, 5)]
    assert [each.format for each in loaded] == ["int8_w8a16", "int8", "int8_w8a16"]


def test_quarks_asymmetric_int8_is_refused_from_its_config_alone():
    config = {"quant_method": "quark", **quark({"dtype": "int8", "symmetric": False, **BY_CHANNEL})}
    with pytest.raises(ValueError, match=r"weight\.symmetric False, which is not served"):
        read_quantization(config).default.weight_format()


@pytest.mark.parametrize("skipped", [False, True], ids=["transformers 5", "transformers 4"])
def test_bitsandbytes_loads_whether_or_not_an_entry_in_the_middle_of_a_name_counted(skipped):
    config = {"load_in_8bit": True, "llm_int8_skip_modules": ["layers.3"]}
    tensors, w13, w2 = written_layer(floats if skipped else partial(int8, name="SCB", factor=127))
    weights = ExpertWeights.from_checkpoint(tensors, config, prefix=PREFIX)
    torch.testing.assert_close(weights.dequantize(), (w13, w2), rtol=1e-6, atol=0)


def test_a_damaged_config_gives_only_a_message():
    """Any one value, at any depth, is replaced by one of another kind."""

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128], "group_size": None}
    group = {"targets": ["re:.*"], "weights": weights, "input_activations": {"num_bits": 8, "group_size": 128}}
    rows = [(methods.split()[0], config, write) for methods, config, write, _ in SERVED]
    rows += [
        ("compressed-tensors", {"config_groups": {"a": group}, "ignore": ["b"], "sparsity_config": {}}, fp8_blocks)
    ]
    rows += [("gptq", GPTQ | {"dynamic": {".*": {"bits": 4}}, "modules_in_block_to_quantize": [["a"]]}, gptq)]
    rows += [("auto-round", GPTQ | {"extra_config": {"a": {"bits": 4}}, "block_name_to_quantize": "model"}, gptq)]
    pick, junk = random.Random(0), [None, 0, -3, 7, 2.5, 10**30, float("nan"), "", "(", [], [1], [[]], {"a": 1}, {1: 2}]
    refused = 0
    for method, config, write in rows:
        tensors = written_layer(write, experts=1)[0]
        for _ in range(30):
            damaged = copy.deepcopy(config | {"quant_method": method})
            holder, key = pick.choice(list(places(damaged)))
            holder[key] = pick.choice(junk)
            try:
                ExpertWeights.from_checkpoint(tensors, damaged, prefix=pick.choice([PREFIX, None]))
            except (TypeError, ValueError) as error:
                assert "config" in str(error) or "_proj" in str(error), damaged
                refused += 1
    assert refused > 15 * len(rows)
