"""Starting real vLLM engines."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from tilestep.harness.serving import server

HERE = Path(__file__).parent
ON_GPU = torch.cuda.is_available()
EXPERTS = ("moe_layers", "fused_moe")
BLOCKS = (*EXPERTS, "moe_blocks", "moe_block")
DELTA_RULE = ("gdn_layers", "gdn_prefill", "gdn_mixed", "gdn_checkpoints")
LAYERS = ("decoder_layers", "layer_projections", "norm_linear")
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    # vLLM's model runner is written in Triton, so without a GPU it runs in the interpreter.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    # vLLM 0.36's own CPU linear layers replace their weights, which its default kind of reload refuses.
    "VLLM_RELOAD_MODE": "layerwise",
    "PYTHONPATH": os.pathsep.join(filter(None, (str(HERE / "avx2_only"), os.environ.get("PYTHONPATH")))),
}
# Several ranks share one NUMA node.
ON_CPU_RANKS = {**ON_CPU, "VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}


def environment(**changes):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TILESTEP_")}
    return {**inherited, **LOOPBACK, **changes}


def plugin_server(arguments, env, log, side="plugin"):
    """Start a server whose workers also have the methods of `ProcessProbe`."""
    path = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(HERE / "extension"))))
    with mock.patch.object(server, "_PROBE", "process_probe.ProcessProbe"):
        return server.Server(side, arguments, {**env, "PYTHONPATH": path}, log, 900)


def run_engine(folder, job, **changes):
    """What the engine generated and counted, with its log."""
    folder.mkdir(exist_ok=True)
    (folder / "job.json").write_text(json.dumps(job))
    command = [sys.executable, HERE / "driver.py", folder / "job.json", folder / "result.json"]
    with (folder / "log").open("w") as log:
        env = environment(**{"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **changes})
        status = subprocess.run(command, env=env, stdout=log, stderr=subprocess.STDOUT, check=False).returncode
    assert status == 0, (folder / "log").read_text()[-8000:]
    return {**json.loads((folder / "result.json").read_text()), "log": (folder / "log").read_text()}


def assert_served(result, names, workers=1):
    print({name: (result["counts"][name]["served"], result["counts"][name]["declined"]) for name in names})
    assert "is switched on for" in result["log"]
    for name in names:
        assert result["counts"][name]["served"] > 0 and result["counts"][name]["declined"] == 0, result["counts"]
        assert result["log"].count(f"tilestep is serving {name}\n") == workers
    assert len(re.findall(r"tilestep \S+ in vLLM \S+ serves:", result["log"])) == workers


def assert_none_of_ours_compiled_late(log):
    assert "Kernel JIT monitor activated" in log
    late = re.findall(r"JIT compilation during inference: (\w+)", log)
    print(f"compiled while serving: {late}")
    ours = ("conv_", "delta_", "linear_", "moe_", "rope_", "router_", "screen_", "shortlist_", "slot_")
    assert [name for name in late if name.startswith(ours)] == []
