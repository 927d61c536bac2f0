"""Compile our projections and MoE blocks for the runs of `model_figures.py` on every core, into Triton's cache.

A server compiles them one after another as it starts. This needs no GPU, and then compiles for an H100. The delta rule
and the attention are left out, since they are compiled for the strides of an engine's pools.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from list_launches import empty, empty_experts, plan
from model_runs import RUNS, Run

from tilestep import Projection, Router, add_rms_norm, moe_block, norm_linear, norm_moe_block
from tilestep._runtime.compiler import compile_launch
from tilestep._runtime.operator import planning
from tilestep._runtime.target import Target
from tilestep.formats import format_with_key
from tilestep.harness.explain.cards import default_card
from tilestep.harness.serving.model import Model
from tilestep.linear.fp8_inputs import fp8_inputs
from tilestep.moe.warmup import plan_size_classes
from tilestep.moe.weights.layout import Layout

# Those of the mixers and of the MLPs, where they are not the run's own.
FORMATS = {"bf16": ("float",) * 2, "all_int4": ("int4",) * 2, "all_nvfp4": ("nvfp4",) * 2, "mixed": ("fp8", "nvfp4")}
OPTIONS: dict[str, Any] = {"static_weights": True, "backend": "triton", "gemma": True}
MOST_TOKENS = 8192
bf16 = partial(empty, dtype=torch.bfloat16)


def plan_site(inputs: int, *outputs: tuple[int, str], **before: Any) -> None:
    """`before` are the keywords for what precedes the projections."""
    given = {"x": bf16(1, inputs * (2 if before.get("swiglu") else 1)), **before, **OPTIONS}
    norm_linear(projections=[Projection.quantize(bf16(n, inputs), format) for n, format in outputs], **given)
    if any(format == "fp8_block" for _, format in outputs):
        fp8_inputs(keeps_floats=len(outputs) > 1, **given)
    if "norm_weight" in before:
        add_rms_norm(**given)


def plan_block(config: dict[str, Any], format: str, norm: dict[str, Any]) -> None:
    hidden, count = config["hidden_size"], config["num_experts"]
    layout, x = Layout(format_with_key(format), True, False, False), bf16(1, hidden)
    weights, shared = (
        empty_experts(layout, n, hidden, config[key], x.dtype)
        for n, key in ((count, "moe_intermediate_size"), (1, "shared_expert_intermediate_size"))
    )
    given = {"weights": weights, "shared": shared, "shared_gate": x, "static_weights": True, "backend": "triton"}
    given["router"] = Router(bf16(count, hidden), config["num_experts_per_tok"], renormalize=True)
    batch = {"x": x, "padding_mask": empty(1, dtype=torch.bool)}
    plan_size_classes(partial(moe_block, **given), MOST_TOKENS, **batch, out=x)
    if norm:
        plan_size_classes(partial(norm_moe_block, **given, **norm, gemma=True), MOST_TOKENS, **batch, residual=x)


def plan_run(run: Run) -> None:
    config: Any = Model.find(run.model, None, run.format, run.ranks).config
    mixers, mlps = FORMATS.get(run.format, (run.format,) * 2)
    hidden, value_heads = config["hidden_size"], config["linear_num_value_heads"]
    keys, values = (
        config["linear_num_key_heads"] * config["linear_key_head_dim"],
        value_heads * config["linear_value_head_dim"],
    )
    queries, kv = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    norm = {} if "hc_count" in config else {"norm_weight": bf16(hidden)}
    added = {**norm, "residual": bf16(1, hidden)} if norm else {}
    for before in (norm, added):  # The first layer has no residual.
        plan_site(hidden, (2 * (keys + values), mixers), (2 * value_heads, "float"), **before)
    plan_site(values, (hidden, mixers))
    plan_site(hidden, (2 * (queries + kv), mixers), **added)
    for before in ({}, {"gate": bf16(1, queries)}):
        plan_site(queries, (hidden, mixers), **before)
    if "num_experts" in config:
        plan_block(config, mlps, norm if run.ranks == 1 else {})
    else:
        plan_site(hidden, (2 * config["intermediate_size"], mlps), **added)
        plan_site(config["intermediate_size"], (hidden, mlps), swiglu=True)


def compile_share(names: list[str], target: Target, shares: int, share: int) -> int:
    """Every process plans all the launches, and compiles its own share of them."""
    torch.set_num_threads(1)
    with planning():
        planned = plan(lambda _: [plan_run(RUNS[name]) for name in names], target)
    launches = [launch for pipeline in planned for launch in (*pipeline.launches, *pipeline.variants)][share::shares]
    for launch in launches:
        compile_launch(launch, target)
    return len(launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS, metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    options, target = parser.parse_args(), replace(default_card().target, index=None)
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        counts = pool.map(partial(compile_share, options.runs, target, options.processes), range(options.processes))
        print(f"compiled {sum(counts)} launches for {target.name}")


if __name__ == "__main__":
    main()
