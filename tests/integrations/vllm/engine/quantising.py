"""Turning a float checkpoint into one in a published format, and into a twin that holds the same numbers as floats."""

import json
import re

import torch
from adapters.published import CHECKPOINTS
from engines import ON_GPU
from safetensors.torch import load_file, save_file

ROUTED = r"\.experts\.\d+\."
# Published FP8 checkpoints quantise more than the routed experts, which a CPU cannot run.
WITH_SHARED = r"\.(experts\.\d+|shared_expert)\." if ON_GPU else ROUTED
WITH_PROJECTIONS = rf"{WITH_SHARED}|\.(in_proj_qkv|in_proj_z|out_proj|[qkvo]_proj)\.weight" if ON_GPU else ROUTED


def quantise(floats, kind, wanted):
    """The checkpoint's tensors. `floats` is changed to the numbers that they stand for, in fp32."""
    write, stored = CHECKPOINTS[kind][0], {}
    for name, weight in floats.items():
        if kind == "bf16":
            stored[name] = weight
        elif re.search(r"\.experts\.\w+_proj$", name):  # gpt-oss stacks its experts, with inputs first.
            parts, meant = zip(*(write(expert.t().float()) for expert in weight), strict=True)
            stored |= {f"{name}_{part}": torch.stack([each[part] for each in parts]) for part in parts[0]}
            floats[name] = torch.stack(meant).mT.contiguous()
        elif re.search(wanted, name):
            parts, meant = write(weight.float())
            stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
            floats[name] = meant.float()
        else:
            stored[name] = weight
    return stored


def write_quantised(twin, folder, kind, wanted):
    """`twin` holds a float checkpoint. Its tensors whose names match `wanted` are rounded, there and in `folder`."""
    floats, values = load_file(twin / "model.safetensors"), json.loads((twin / "config.json").read_text())
    stored = quantise(floats, kind, wanted)
    if scheme := CHECKPOINTS[kind][1]:
        plain = [name.removesuffix(".weight") for name in stored if stored[name] is floats.get(name)]
        values["quantization_config"] = {**scheme, "modules_to_not_convert": plain}
        if scheme["quant_method"] == "compressed-tensors":
            values["quantization_config"]["ignore"] = ["re:.*shared_experts.*"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(values))
    save_file(stored, folder / "model.safetensors")
    save_file(floats, twin / "model.safetensors")
