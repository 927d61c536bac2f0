"""Small checkpoints with several schemes, each written and dequantised by one library: `LIBRARY COUNT FILE`.

Some of these libraries patch transformers when they are imported, so the tests run this in a process of its own.
A checkpoint is its config, its tensors, and for each projection the library's floats and whether it quantises inputs.
"""

import copy
import json
import random
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

LAYERS, EXPERTS, HIDDEN, INTERMEDIATE = 4, 2, 256, 128


def new_model():
    def linear(n, k):
        module = nn.Linear(k, n, bias=False)
        sizes = torch.rand(n // 16, k // 16).mul(4).exp2().repeat_interleave(16, 0).repeat_interleave(16, 1)
        module.weight = nn.Parameter(torch.randn(n, k) * sizes / 64, requires_grad=False)
        return module

    def layer():
        shapes = {"gate_proj": (INTERMEDIATE, HIDDEN), "up_proj": (INTERMEDIATE, HIDDEN)}
        shapes["down_proj"] = (HIDDEN, INTERMEDIATE)
        experts = [nn.ModuleDict({name: linear(*shape) for name, shape in shapes.items()}) for _ in range(EXPERTS)]
        mlp = nn.ModuleDict({"gate": linear(128, HIDDEN), "experts": nn.ModuleList(experts)})
        return nn.ModuleDict({"self_attn": nn.ModuleDict({"q_proj": linear(128, HIDDEN)}), "mlp": mlp})

    return nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleList(layer() for _ in range(LAYERS))})})


def linears(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}


def in_layer(model, layer):
    return [name for name in linears(model) if name.startswith(f"model.layers.{layer}.mlp.experts.")]


def by_compressed_tensors(pick):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import compress_module, decompress_module

    def targets():
        layer, other = pick.sample(range(LAYERS), 2)
        return pick.choice(
            [
                in_layer(model, layer),
                [rf"re:.*\.{layer}\.mlp\.experts\..*"],
                [rf"re:model\.layers\.[{layer}{other}]\.mlp"],
                ["re:.*experts.*"],
                ["re:.*self_attn.*", "re:experts"],  # A pattern must match from the name's start.
            ]
        )

    def scheme(targets):
        name = pick.choice([*presets, *own])
        if name in presets:
            return q.preset_name_to_scheme(name, targets)
        return q.QuantizationScheme(targets=targets, weights=q.QuantizationArgs(**own[name]))

    presets = ["W4A16", "W4A16_ASYM", "W4A8", "W8A8", "W8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16"]
    presets += ["MXFP4", "MXFP4A16"]
    own = {
        "int4 in 32": {"num_bits": 4, "strategy": "group", "group_size": 32},
        "int8 rows": {"num_bits": 8, "strategy": "channel"},
        "fp8 rows": {"num_bits": 8, "type": "float", "strategy": "channel"},
        "fp8 blocks": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [64, 32]},
    }
    model = new_model()
    groups = [scheme(targets()) for _ in range(3)] + [scheme(["Linear"])] * pick.randrange(2)
    pick.shuffle(groups)
    ignore = ["re:.*gate$", *pick.choice([[], targets(), in_layer(model, 0)])]
    config = q.QuantizationConfig(config_groups={f"group_{i}": g for i, g in enumerate(groups)}, ignore=ignore)
    q.apply_quantization_config(model, config, show_progress=False)
    tensors, meant = {}, {}
    for name, module in linears(model).items():
        if used := getattr(module, "quantization_scheme", None):
            weights, (n, k), extra = used.weights, module.weight.shape, {}
            size = weights.group_size if (weights.group_size or 0) > 0 else k
            sides = weights.block_structure or (n if weights.strategy == "tensor" else 1, size)
            blocks = module.weight.unflatten(1, (-1, sides[1])).unflatten(0, (-1, sides[0]))
            if hasattr(module, "weight_global_scale"):
                extra["global_scale"] = q.utils.generate_gparam(module.weight.min(), module.weight.max())
                module.weight_global_scale.data.copy_(extra["global_scale"])
            found = q.utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights, **extra)
            for part, values in zip((module.weight_scale, module.weight_zero_point), found, strict=True):
                part.data.copy_(values.reshape(part.shape))
            compress_module(module)
        tensors |= {f"{name}.{part}": tensor.clone() for part, tensor in module.state_dict().items()}
        if used:
            decompress_module(module)
        meant[name] = module.weight.data, bool(used and used.input_activations and used.weights.num_bits == 8)
    return config.model_dump(mode="json"), tensors, meant


def by_modelopt(pick):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import quant_utils
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from modelopt.torch.quantization import qtensor

    def calibrate(part):
        for module in linears(part).values():
            module(torch.randn(2, module.in_features))

    def dequantized(kind, module, shape):
        codes, scales = module.weight.data, module.weight_scale
        if "nvfp4" in kind:
            options = {"scale": scales, "double_scale": module.weight_scale_2, "block_sizes": {-1: 16}}
            return qtensor.NVFP4QTensor(shape, torch.float32, codes).dequantize(torch.float32, **options)
        if kind == "fp8_pb_wo":
            options = {"scale": scales.reshape(len(scales), -1), "block_sizes": {-1: 128, -2: 128}}
            return qtensor.FP8QTensor(shape, torch.float32, codes).dequantize(torch.float32, **options)
        by_row = kind == "fp8_pc_pt"
        scales, kind = (scales.reshape(-1, 1), "fp8") if by_row else (scales, kind)
        return quant_utils.from_quantized_weight(codes, scales, kind, torch.float32)

    recipes = ["FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "INT8_WEIGHT_ONLY"]
    recipes += ["NVFP4_DEFAULT", "W4A16_NVFP4", None]
    model = new_model()
    for layer in model.model.layers:
        for part in (layer.self_attn, layer.mlp.experts):
            if recipe := pick.choice(recipes):
                mtq.quantize(part, copy.deepcopy(getattr(mtq, f"{recipe}_CFG")), lambda _, part=part: calibrate(part))
    config, tensors, meant = quant_utils.get_quant_config(model), {}, {}
    for name, module in linears(model).items():
        kind, shape = quant_utils.get_quantization_format(module), module.weight.shape
        if kind:
            _export_quantized_weight(module, torch.float32)
        tensors |= {f"{name}.{part}": t for part, t in module.state_dict().items() if "quantizer" not in part}
        floats = dequantized(kind, module, shape) if kind else module.weight.data
        meant[name] = floats, bool(kind and "fp4" not in kind and module.input_quantizer.is_enabled)
    return convert_hf_quant_config_format(config) if pick.randrange(2) else config, tensors, meant


def by_auto_round(pick):
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
    from auto_round.inference.convert_model import get_layer_config

    def scheme():
        symmetric = pick.random() < 0.6
        return {"bits": pick.choice([4, 8]) if symmetric else 4, "sym": symmetric, "group_size": pick.choice([32, 128])}

    model, layout = new_model(), pick.choice(["auto_round", "auto_round:auto_gptq"])
    listed, matched, kept, _ = pick.sample(range(LAYERS), 4)
    extra = dict.fromkeys(in_layer(model, listed), scheme()) | {name: {"bits": 16} for name in in_layer(model, kept)}
    extra[rf".*layers\.{matched}\.mlp\.experts.*down_proj.*"] = {"group_size": 64}
    config = {"quant_method": "auto-round", "packing_format": layout, "data_type": "int", **scheme()}
    config |= {"block_name_to_quantize": "model.layers", "extra_config": extra}
    schemes, tensors, meant = get_layer_config(model, SimpleNamespace(**copy.deepcopy(config))), {}, {}
    for name, module in linears(model).items():
        (n, k), own = module.weight.shape, schemes.get(name)
        if own is not None and own["bits"] < 16:
            bits, size, levels = own["bits"], own["group_size"], 2 ** own["bits"]
            scales = (module.weight.unflatten(1, (-1, size)).abs().amax(2) / (levels / 2)).log2().round().exp2()
            zeros = levels // 2 if own["sym"] else torch.randint(1, levels, scales.shape)
            packed = dynamic_import_quant_linear_for_packing(layout, bits, size, own["sym"])(bits, size, k, n, False)
            packed.device = "cpu"
            packed.pack(module, scales, zeros, None, device="cpu")
            module = packed
        tensors |= {f"{name}.{part}": tensor for part, tensor in module.state_dict().items()}
        meant[name] = module(torch.eye(k)).t(), False
    return config, tensors, meant


def by_gptqmodel(pick):
    from gptqmodel import BACKEND, AWQConfig, GPTQConfig, RTNConfig
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.quantization.config import clone_rtn_config_for_module
    from gptqmodel.quantization.rtn import RTN
    from gptqmodel.utils import model as packing

    def scheme():
        symmetric = pick.random() < 0.5
        bits = pick.choice([4, 8]) if symmetric and layout != "gemm" else 4
        return {"bits": bits, "sym": symmetric, "group_size": pick.choice([32, 64, 128, -1])}

    def pattern():
        layer, other = pick.sample(range(LAYERS), 2)
        return pick.choice(
            [rf".*\.{layer}\.mlp\.experts\..*", rf"model\.layers\.[{layer}{other}]\.", ".*experts.*", "experts"]
        )

    def dequantized(module):
        module.scales = module.scales.float()  # In fp16 the products would be rounded.
        if layout == "gemm":
            return dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, module.group_size).t()
        if layout == "gptq":
            packing.convert_gptq_v1_to_v2_format_module(module, module.bits, module.pack_dtype)
        return module.dequantize_weight().t()

    model, layout = new_model(), pick.choice(["gptq", "gptq_v2", "gemm"])
    usual, dynamic = scheme(), {}
    for _ in range(2):
        dynamic[pick.choice(["+:", ""]) + pattern()] = {k: v for k, v in scheme().items() if v != usual[k]}
    dynamic |= {r"-:.*\.gate$": {}, rf"-:.*\.{pick.randrange(2 * LAYERS)}\.mlp": {}}
    options = {"format": layout, "dynamic": dynamic, "desc_act": False, "offload_to_disk": False, **usual}
    config, rounding = (AWQConfig if layout == "gemm" else GPTQConfig)(**options), RTNConfig(**options)
    floats, rounded = linears(model), {}
    for name, module in floats.items():
        if own := clone_rtn_config_for_module(rounding, name):
            module.weight.data[::7].abs_()  # These rows get the zero point 0.
            module.weight.data, *rounded[name] = RTN(module, own).quantize()[:4]
    backend = BACKEND.AWQ_TORCH if layout == "gemm" else BACKEND.GPTQ_TORCH
    kind = packing.make_quant(model, config, rounded, backend, "lm_head", pack=True, device=packing.DEVICE.CPU)
    modules, tensors, meant = dict(model.named_modules()), {}, {}
    for name in floats:
        module = modules[name]
        if name in rounded:
            packing.pack_module(name, modules, *rounded[name], floats, kind, None, quantize_config=config)
        tensors |= {f"{name}.{part}": tensor.clone() for part, tensor in module.state_dict().items()}
        meant[name] = dequantized(module) if name in rounded else module.weight.data, False
    return config.to_dict(), tensors, meant


def by_quark(pick):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config as q
    from quark.torch.quantization.config.template import QuantizationSchemeCollection
    from safetensors.torch import load_file
    from transformers import PreTrainedConfig, PreTrainedModel

    class Model(PreTrainedModel):
        def __init__(self):
            super().__init__(PreTrainedConfig())
            self.model = new_model().model
            self.post_init()

        def init_weights(self):
            pass

        def forward(self, x):
            for module in linears(self).values():
                module(x[:, : module.in_features])

    def scheme():
        name = pick.choice([*presets, *own])
        if name in presets:
            return QuantizationSchemeCollection().get_scheme(name).config
        return q.QLayerConfig(weight=own[name](ch_axis=0, symmetric=True, is_dynamic=False).to_quantization_spec())

    def patterns():
        layer, other = pick.sample(range(LAYERS), 2)
        return pick.choice(
            [
                in_layer(model, layer),
                [f"*.{layer}.mlp.experts.*"],
                [f"model.layers.[{layer}{other}].*"],
                ["*experts*"],
                ["*self_attn*", "*.mlp", f"model.layers.{layer}"],  # A pattern must match the whole name.
            ]
        )

    presets = ["int4_wo_32", "int4_wo_128", "uint4_wo_64", "int8", "fp8", "ptpc_fp8", "mxfp4", "nvfp4"]
    own = {"int8 rows": q.Int8PerChannelSpec, "fp8 rows": q.FP8E4M3PerChannelSpec}
    model, rules = Model(), {}
    for _ in range(3):
        rules |= dict.fromkeys(patterns(), scheme())
    # transformers sorts the keys of config.json, so no other order would survive.
    rules, exclude = dict(sorted(rules.items())), ["*.gate", *pick.choice([[], patterns()])]
    quantizer = ModelQuantizer(q.QConfig(global_quant_config=scheme(), layer_quant_config=rules, exclude=exclude))
    model = quantizer.freeze(quantizer.quantize_model(model, [torch.randn(2, HIDDEN)]))
    with tempfile.TemporaryDirectory() as folder:
        export_safetensors(model, folder, pack_method=pick.choice(["reorder", "order"]))
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        tensors = {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}
    meant = {}
    for name, module in linears(model).items():
        floats = module._get_qweight(module.weight) if hasattr(module, "weight_quantizer") else module.weight.data
        eight_bits = module.weight.dtype in (torch.int8, torch.float8_e4m3fn)
        meant[name] = floats, eight_bits and module.input_quantizer is not None
    return config, tensors, meant


def by_bitsandbytes(pick):
    """The library has no config of its own. transformers writes it, and chooses the modules."""
    from transformers import BitsAndBytesConfig
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight, replace_with_bnb_linear

    model, (layer, other) = new_model(), pick.sample(range(LAYERS), 2)
    choices = [
        in_layer(model, layer),
        [name.removeprefix("model.") for name in in_layer(model, layer)],
        [f"model.layers.{layer}"],
        [rf".*\.[{layer}{other}]\.mlp"],
        ["q_proj", "experts", f"layers.{layer}"],  # An entry must stand at the name's start or at its end.
    ]
    config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["mlp.gate", *pick.choice(choices)])
    floats, tensors, meant = linears(model), {}, {}
    replace_with_bnb_linear(model, config.llm_int8_skip_modules, config)
    for name, module in linears(model).items():
        if module is not floats[name]:
            module.weight = type(module.weight)(floats[name].weight.data, requires_grad=False).to("cpu")
        tensors |= {f"{name}.{part}": tensor for part, tensor in module.state_dict().items()}
        meant[name] = dequantize_bnb_weight(module.weight, getattr(module, "state", None)).data, False
    return config.to_dict(), tensors, meant


if __name__ == "__main__":
    library, count, file = sys.argv[1:]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.no_grad():
        written = [globals()[f"by_{library}"](random.Random(seed)) for seed in range(int(count))]
    torch.save([(json.dumps(config), *rest) for config, *rest in written], file)
