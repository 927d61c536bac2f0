"""Checkpoints for SGLang, and the settings under which it runs them with or without a GPU."""

import importlib.util
import json
import os
from pathlib import Path
from unittest import mock

import drafting
import torch
from quantising import ROUTED

ON_GPU = torch.cuda.is_available()
NO_CARD = str(Path(__file__).with_name("no_card"))
LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# Triton's interpreter has no arithmetic in bf16.
ON_CPU = {"TRITON_INTERPRET": "1", "SGLANG_MAMBA_CONV_DTYPE": "float16", "OMP_NUM_THREADS": "1"}
ON_CPU["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"  # Without it, each rank needs a NUMA node.
FLAGS = {
    "host": "127.0.0.1", "skip_tokenizer_init": True, "context_length": 2048, "max_total_tokens": 16384,
    "max_running_requests": 8, "max_mamba_cache_size": 96,
    **({} if ON_GPU else {"device": "cpu", "dtype": "float16", "attention_backend": "torch_native"}),
}  # fmt: skip
if not importlib.util.find_spec("sgl_fa3"):  # Hopper's default comes in a package of its own.
    FLAGS.setdefault("attention_backend", "triton")
# As in published FP8 checkpoints.
_MATRICES = r"\.(experts\.\d+|shared_expert)\.|\.(in_proj_qkvz?|in_proj_z|out_proj|[qkvo]_proj)\.weight"
_SMALL_HEADS = {"linear_key_head_dim": 64, "linear_value_head_dim": 32}


def environment(folder):
    """The ranks meet in a file, since torch's own store would listen on every interface."""
    store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store"}
    path = os.pathsep.join(filter(None, (NO_CARD, os.environ.get("PYTHONPATH"))))
    return LOOPBACK | store | ({} if ON_GPU else {**ON_CPU, "PYTHONPATH": path})


def checkpoint(folder, model="qwen3.5", kind="bf16", seed=0):
    """Save a model whose layers all matter, and return it in fp32. 8-bit kinds quantise the projections too."""
    config, is_8_bit = drafting.CONFIGS[model](), "8" in kind
    if not ON_GPU:
        config.get_text_config().update(_SMALL_HEADS)
    with mock.patch.multiple(
        drafting, **dict.fromkeys(("ROUTED", "WITH_PROJECTIONS"), _MATRICES if is_8_bit else ROUTED)
    ):
        reference = drafting.checkpoint(config, folder, "cuda" if ON_GPU else "cpu", seed, kind)
    values = json.loads((folder / "config.json").read_text())
    values.get("text_config", values)["full_attention_interval"] = 4  # SGLang does not read `layer_types`.
    # SGLang wants a rule for every linear layer.
    kept = (
        ["in_proj_a", "in_proj_b", "lm_head"] if is_8_bit else ["linear_attn", "self_attn", "shared_expert", "lm_head"]
    )
    scheme = values.get("quantization_config", {})
    if scheme.get("quant_method") == "compressed-tensors":
        scheme["ignore"] = [f"re:.*{name}.*" for name in kept]
        scheme["config_groups"] = {"all": {**scheme["config_groups"]["experts"], "targets": ["Linear"]}}
    elif scheme.get("quant_method") == "modelopt":
        scheme["ignore"] = [f"*{name}*" for name in kept]
    (folder / "config.json").write_text(json.dumps(values))
    return reference
