"""Compiling for GPUs with no device. `test_compile.py` runs these in a process that is not interpreting."""

import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from threading import Thread
from unittest import mock

import pytest
import stub_cuda
import torch
import triton
from compiles import watch_compiles
from helpers import CPU, Work
from serving import compiled_while_serving, plans_over_random_steps, whole_layer

from tilestep import (
    BackendError,
    CommMethod,
    ExpertWeights,
    Projection,
    Router,
    StateRing,
    fused_moe,
    gated_delta_fn,
    gated_delta_ring_flush,
    moe_block,
    warmup,
)
from tilestep._core.checks import FLOATS
from tilestep._core.extras import release
from tilestep._runtime import compiler, triton_compat
from tilestep._runtime.compiler import compile_launch
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.plans import forget_plans
from tilestep._runtime.target import UNIFIED_BUFFER, Target, assume
from tilestep.formats import FORMATS, format_of
from tilestep.harness.cases import Random
from tilestep.harness.explain.cards import CARDS
from tilestep.harness.families import CHECKS, FAMILIES
from tilestep.harness.families.attention.tables import decoding
from tilestep.harness.families.block.cases import BlockCase, RouteCase
from tilestep.harness.families.block.tables import normed_blocks
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase
from tilestep.harness.families.conv.tables import prefill, update
from tilestep.harness.families.delta import tables as delta
from tilestep.harness.families.delta.ring_cases import RingAcceptCase, RingCase, with_ring
from tilestep.harness.families.linear.head_cases import HeadCase
from tilestep.harness.families.linear.screen_cases import ScreenCase
from tilestep.harness.families.linear.tables import around_delta_rule, dense_27b
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.harness.families.moe.parallel import PARALLEL
from tilestep.harness.families.moe.tables import MOE_SHAPES
from tilestep.harness.families.slots.cases import SlotCase
from tilestep.linear.tiles import STRIP_TOKENS
from tilestep.moe.weights.layout import Layout
from tilestep.recurrent.gated_delta.ring.arguments import FlushCall

TARGETS = {
    "sm_75": CARDS["T4"].target,
    "sm_80": CARDS["A100"].target,
    "sm_90": CARDS["H100"].target,
    "sm_100": CARDS["B200"].target,
    "gfx942": CARDS["MI300X"].target,
}
TENSOR_MEMORY_COLUMNS = 512  # Beyond Blackwell's, Triton compiles a kernel that only traps.
HOPPER_MMA = (r"wgmma\S*e4m3\.e4m3", r"wgmma\S*bf16\.bf16")  # With quantised inputs, and without.
INT8_MMA = {"cuda": r"mma\S*\.s32\.s8\.s8|kind::i8", "hip": r"v_mfma_i32\w+_i8"}


def first_check(kind, suits):
    """The first case of `tilestep check` that has exactly this type, and whose fields suit."""
    return next(case for case in CHECKS if type(case) is kind and suits(case))


# Between them, these launch the kernels of the conv, the slots, the experts, the router and the delta rule's update.
ON_EVERY_BACKEND = [
    first_check(PrefillCase, lambda case: case.fresh and case.spare_tokens),
    first_check(UpdateCase, lambda case: case.form == "packed" and case.accepted),
    first_check(SlotCase, lambda case: case.disabled and case.gather == "windowed"),
    first_check(MoeCase, lambda case: case.format == "int8" and case.shared and case.swiglu_limit),
    first_check(BlockCase, lambda case: case.format == "int8" and case.shared_weighted),
    first_check(delta.UpdateCase, lambda case: case.accepted),
]
EVERY_KERNEL = [
    *ON_EVERY_BACKEND,
    first_check(SlotCase, lambda case: case.disabled and case.gather == "direct"),
    first_check(MoeCase, lambda case: case.format == "int8" and case.listed),
    first_check(RouteCase, lambda case: case.routing.groups[0] == 3),
    first_check(delta.PrefillCase, lambda case: case.padding and case.fresh),
]


def run(case):
    case.run(case.arguments(CPU, "triton"))


def empty(*sizes, dtype=torch.float32):
    """A tensor with no storage."""
    return torch.empty(sizes, dtype=dtype, device="meta")


def empty_experts(hidden, intermediate, experts, dtype, format=None):
    codes = empty(dtype=dtype)
    layout = Layout(format or format_of(codes))
    parts = zip(*(layout.format.parts(codes, m) for m in layout.matrices(2 * intermediate, hidden)), strict=True)
    banks = [empty(experts, *part.shapes[0], dtype=part.dtypes[0]) for pair in parts for part in pair]
    return ExpertWeights._of(layout, banks)


def real_moe(shape, tokens, dtype, format=None):
    hidden, _, _, top_k = shape
    batch = empty(tokens, top_k, dtype=torch.int32), empty(tokens, top_k)
    x, weights = empty(tokens, hidden, dtype=torch.bfloat16), empty_experts(*shape[:3], dtype, format)
    with Work() as work:
        fused_moe(x, weights, *batch, backend="triton")
    return work.total


def only_the_variant_that_runs():
    build = Pipeline.build
    Pipeline.build = lambda pipeline: pipeline.variants.clear() or build(pipeline)


def _run_all(cases):
    only_the_variant_that_runs()
    for case in cases:
        run(case)


def every_case(target):
    _run_all(case for case in CHECKS if case.family not in ("block", "delta") and case.runs_on_ascend)


def every_narrow_case(target):
    _run_all(case for case in CHECKS if case.family not in ("block", "delta", "linear") and not case.runs_on_ascend)


def every_block_case(target):
    _run_all(case for case in CHECKS if case.family == "block")


def every_delta_case(target):
    _run_all(case for case in CHECKS if case.family == "delta" and not isinstance(case, RingCase))


def every_ring_case(target):
    _run_all(case for case in CHECKS if isinstance(case, RingCase))


def every_linear_case(target):
    _run_all(case for case in CHECKS if case.family == "linear")


def projections(target):
    """Every size class at Qwen3.5's sizes. One token is one launch, and so are a few with no norm on a large GPU."""
    for case in around_delta_rule(2048, delta.QWEN, "fp8_block", 1):
        with watch_compiles() as compiled:
            run(case)
        names = [binary.name for binary in compiled]
        counts = [names.count(f"linear_{kernel}") for kernel in ("matvec", "few_tokens", "matmul")]
        assert counts == ([1, 3, 2] if target.is_large and not case.normed else [1, 0, 3]), names


def spilled_bytes(binary):
    return resource(binary, "STACK")


def resource(binary, name):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(rf"{name}:(\d+)", usage)[1])


def dense_projections(format, target):
    """Every size class of the 27B's projections is on the matrix units, and keeps its values in registers."""
    for case in dense_27b(format, 1):
        x, weights = empty(1, case.hidden, dtype=case.dtype), []
        for outputs, name in case.projections:
            weights.append(Projection.quantize(empty(outputs, case.hidden, dtype=case.dtype), name))
        with watch_compiles() as compiled:
            case.run({"x": x, "projections": weights, "backend": "triton"})
        matmuls = [binary for binary in compiled if binary.name in ("linear_matmul", "linear_matmul_cluster")]
        assert len(matmuls) == 3, case.label
        strips = [binary for binary in compiled if binary.name == "linear_strips"]
        assert len(strips) == len(STRIP_TOKENS) * target.is_large, case.label
        for binary in strips:  # Only the last sums pass between threads.
            assert binary.asm["ptx"].count("shfl.sync") <= 64 and binary.metadata.shared <= 8192, case.label
        for binary in matmuls:
            assert re.search(HOPPER_MMA[1] if target.arch == 90 else "mma", binary.asm["ptx"]), case.label
            assert not spilled_bytes(binary), case.label
            # Only a float weight's dot may still run when the next step starts, since it is read from shared memory.
            running = re.findall(r"warp_group_dot_wait.*pendings = [1-9]", binary.asm["ttgir"])
            assert len(running) <= sum(each.format == "float" for each in weights), case.label


int4_projections, nvfp4_projections = partial(dense_projections, "int4"), partial(dense_projections, "nvfp4")


def summed_layouts(binary):
    """How the operand of each reduction is spread over the threads, which decides the order of its terms."""
    text = binary.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (#ttg.*)$", text, re.M))
    operands = re.findall(r"\}\) : \((tensor<.*?)\) ->", text)
    return [re.sub(r"#\w+", lambda name: layouts.get(name[0], name[0]), operand) for operand in operands]


def delta_rule(target):
    """At Qwen's heads a prefill is on the matrix units and an update is one launch. The widest heads fit too."""
    with watch_compiles() as decode:
        run(replace(delta.update(delta.QWEN, 1), interleaved=True))
    assert {binary.name for binary in decode} == {"delta_update"}
    with watch_compiles() as compiled:
        run(replace(delta.prefill(delta.QWEN, 1, 2), interleaved=True))
    matmuls = [binary for binary in compiled if binary.name in ("delta_solve", "delta_scan")]
    wanted = HOPPER_MMA[1] if target.arch == 90 else "mma|mfma"
    assert matmuls and all(re.search(wanted, binary.asm.get("ptx") or binary.asm["amdgcn"]) for binary in matmuls)
    *alone, in_prefill = (summed_layouts(each) for each in (*decode, *compiled) if each.name == "delta_update")
    assert alone and in_prefill and all(each == in_prefill for each in alone), (
        "a token's bits would depend on the batch or the function"
    )
    only_the_variant_that_runs()
    run(delta.prefill((1, 1, 256, 256), 1, 2))
    run(delta.CommitCase("", [2], delta.QWEN, accepted=[2]))


def speculation(target):
    """The ring and the draft head at Qwen3.5's sizes multiply on the matrix units."""
    with watch_compiles() as compiled:
        for drafts in (0, 3):
            run(delta.ring(delta.QWEN, 1, drafts))
        run(HeadCase("", 1, 2048, 4096))
    products = [binary for binary in compiled if binary.name in ("delta_ring_apply", "shortlist_score")]
    assert len({binary.name for binary in products}) == 2
    assert all(re.search("mma|mfma", binary.asm.get("ptx") or binary.asm["amdgcn"]) for binary in products)


def around_the_layers(target):
    """The screened head, the block with its norm, the rotation and the attention, at Qwen3.5's sizes."""
    with watch_compiles() as compiled:
        run(ScreenCase("", 1, 2048, 4096, 20))
        run(replace(FAMILIES["rope"].benchmarks(True, False)[0], block_size=16))
        run(decoding(FAMILIES["attention"].checks[0], [200], drafts=3))
        for tokens in (1, 4):
            run(replace(normed_blocks()[0], experts=16, tokens=tokens))
    code = {binary.name: binary.asm.get("ptx") or binary.asm["amdgcn"] for binary in reversed(compiled)}
    assert re.search(INT8_MMA[target.vendor], code["screen_score"])
    assert re.search("mma|mfma", code["attention_parts"])
    for name in ("router_norm", "moe_matvec_up"):
        assert ("griddepcontrol.wait" in code[name]) == target.supports_pdl
    if target.has_ptx:
        assert code["rope_heads"].count("st.global.v4") >= 4


def verify_sums_as_decode(target):
    """With any pool, a verify step adds its terms in the order of a plain step, and so has its bits."""
    for state_dtype in (torch.float32, torch.bfloat16):
        with watch_compiles() as compiled:
            for drafts in (0, 3):
                run(replace(delta.update(delta.QWEN, 1, drafts), state_dtype=state_dtype))
        first, *others = map(summed_layouts, compiled)
        assert first and len(others) == 3 and all(each == first for each in others)


def every_format(target):
    """A decode and a prefill at a real size, on the matrix units."""
    for format, tokens in product(FORMATS.values(), (8, 4096)):
        if not format.runs_on_ascend:
            with watch_compiles() as compiled:
                real_moe(MOE_SHAPES["Qwen3-Next"], tokens, format.code_dtypes[0], format)
            wanted = HOPPER_MMA[format.inputs is None] if target.arch == 90 else "mma|mfma"
            matmuls = [binary for binary in compiled if binary.name.endswith("_matmul")]
            assert len(matmuls) == 2
            for binary in matmuls:
                assert re.search(wanted, binary.asm.get("ptx") or binary.asm["amdgcn"]), format
                if not format.inputs:  # The next step would unpack its weights over those of a dot that still runs.
                    assert not re.search(r"warp_group_dot_wait.*pendings = [1-9]", binary.asm["ttgir"]), format


def old_card(target):
    """Each format compiles, or is refused by name."""
    only_the_variant_that_runs()
    run(replace(delta.update(delta.QWEN, 1), dtype=torch.float16))
    with pytest.raises(BackendError, match="gated_delta_fn needs sm_80"):
        run(delta.prefill(delta.QWEN, 1, 2))
    for name, format in FORMATS.items():
        refused = pytest.raises(BackendError, match=f"{name} weights need sm_80")
        with refused if name in ("int8", "mxfp4", "nvfp4") else nullcontext():
            real_moe((256, 128, 8, 2), 4, torch.bfloat16 if name == "float" else format.code_dtypes[0], format)


def real_block(tokens, format, shared_format, **rule):
    """Qwen3.5-35B's sizes. Returns the kernels that it launches."""
    experts = [
        empty_experts(
            2048, 512, count, torch.bfloat16 if name == "float" else FORMATS[name].code_dtypes[0], FORMATS[name]
        )
        for name, count in ((format, 256), (shared_format, 1))
    ]
    x, weight, gate = (empty(rows, 2048, dtype=torch.bfloat16) for rows in (tokens, 256, 1))
    router, pipelines, build = Router(rule.pop("weight", weight), 8, **rule), [], Pipeline.build
    with mock.patch.object(Pipeline, "build", lambda one: pipelines.append(one) or build(one)):
        moe_block(x, router, experts[0], shared=experts[1], shared_gate=gate, backend="triton")
    return [compile_launch(launch, pipelines[0].target) for launch in pipelines[0].launches]


def whole_block(target):
    """Up to 8 tokens take four launches, whatever the shared expert is, and every stage in them is inlined."""
    grouped = {"weight": empty(256, 2048), "correction_bias": empty(256), "num_groups": 8, "topk_groups": 4}
    for tokens, formats, rule, launches in (
        (1, ("fp8_block", "fp8_block"), {}, 4),
        (8, ("int4", "float"), grouped, 4),
        (8000, ("fp8_block", "fp8_block"), grouped, 8),
        (8000, ("float", "float"), {}, 8),
    ):
        binaries = real_block(tokens, *formats, **rule)
        assert len(binaries) == launches, [binary.name for binary in binaries]
        assert not any("tt.call" in binary.asm["ttir"] for binary in binaries)


def ascend_kernels(target):
    """A GPU runs them too, to show that their programs do not race."""
    with assume(replace(target, ascend=True, cores=48, shared_bytes=UNIFIED_BUFFER)):
        for case in ON_EVERY_BACKEND:
            case.run(case.arguments(CPU, "ascend"))


def every_kernel(target):
    for case in EVERY_KERNEL:
        if case.family != "delta":
            run(case)
    with watch_compiles() as compiled:
        for tokens in (1, 64, 4096):
            real_moe(MOE_SHAPES["Qwen3-30B"], tokens, torch.int8)
    matmuls = [binary.asm.get("ptx") or binary.asm["amdgcn"] for binary in compiled if binary.name == "moe_matmul"]
    assert matmuls and all(re.search(INT8_MMA[target.vendor], text) for text in matmuls)
    real_moe(MOE_SHAPES["DeepSeek-V3 shard"], 4096, torch.bfloat16)


def every_dtype_triple(target):
    only_the_variant_that_runs()
    for x, weight, state in product(FLOATS, repeat=3):
        dtypes = {"dtype": x, "weight_dtype": weight, "state_dtype": state}
        for case in (PrefillCase("", [3], 512, **dtypes), UpdateCase("", [1], 512, **dtypes)):
            assert case.run(case.arguments(CPU, "triton")).dtype == x


def wide_accesses(target):
    only_the_variant_that_runs()
    for case in (prefill(8192, 1, 4), prefill(8192, 1, 512), replace(update(8192, 2), margin=2048)):
        with watch_compiles() as compiled:
            run(case)
        (fast,) = compiled
        assert not re.search(r"(ld|st)\.global\.b16", fast.asm["ptx"]) and fast.metadata.shared == 0


def delta_scratch(tokens, sequences):
    given = delta.prefill(delta.QWEN, 1, 1).arguments(CPU, "triton")
    layer = given["weights"].to("meta"), given["conv_states"].to("meta"), given["states"].to("meta")
    qkvz, ba, out = (empty(tokens, columns, dtype=torch.bfloat16) for columns in (12288, 64, 4096))
    starts, lines = (empty(count, dtype=torch.int32) for count in (sequences + 1, sequences))
    with Work() as work:
        gated_delta_fn(qkvz, ba, *layer, starts, lines, out=out, backend="triton")
    return work.total


def linear_scratch(target):
    small, longer, wider = (
        real_moe((2048, 512, experts, 8), tokens, torch.int8)
        for experts, tokens in ((64, 4096), (64, 40960), (512, 4096))
    )
    assert longer <= 10 * small and wider <= 1.01 * small
    only_the_variant_that_runs()
    assert delta_scratch(65536, 1) <= 16 * delta_scratch(4096, 1) and delta_scratch(4096, 2048) == delta_scratch(
        4096, 1
    )
    assert delta_scratch(64, 1) < 32 * 128 * 128 * 4, "a chunk takes less than its fp32 states would"


def system_scope(target):
    case = next(case for case in PARALLEL if case.layer.shared)
    with watch_compiles() as compiled:
        whole, _, layer = case.build(CPU, "triton", method=CommMethod.FUSED_MC2)
        layer(**replace(whole, tokens=3).batch(Random(CPU, 0)))
    (ptx,) = (binary.asm["ptx"] for binary in compiled if binary.name == "ep_handshake")
    assert "st.release.sys" in ptx and "ld.acquire.sys" in ptx and not re.search(r"\b(atom|red)\.", ptx)


def fused_fp8(target):
    """The send quantises to e4m3, and the experts multiply that on the matrix units."""
    for format in ("fp8_block 128 128", "fp8"):
        case = replace(PARALLEL[0], layer=replace(PARALLEL[0].layer, hidden=256, intermediate=128, format=format))
        with watch_compiles() as compiled:
            whole, _, layer = case.build(CPU, "triton", method=CommMethod.FUSED_MC2)
            layer(**replace(whole, tokens=3).batch(Random(CPU, 0)))
        (send,) = (binary.asm["ptx"] for binary in compiled if binary.name == "ep_send")
        assert "e4m3" in send
        assert any(re.search(r"mma\S*e4m3\.e4m3", binary.asm["ptx"]) for binary in compiled), format


def warm_layers(target):
    case = replace(next(case for case in PARALLEL if case.layer.shared), capacity=40)
    for method in (CommMethod.FUSED_MC2, CommMethod.MC2):
        whole, _, layer = case.build(CPU, "triton", method=method)
        layer.warmup(**whole.batch(Random(CPU, 0)))
        with watch_compiles() as compiled:
            for tokens, rows in ((0, 0), (0, 5), (1, 1), (3, 17), (16, 16), (33, 40)):
                batch = replace(whole, tokens=tokens).batch(Random(CPU, 0))
                layer(**batch, active_mask=torch.ones(tokens, dtype=torch.bool), max_rank_tokens=rows)
        assert not compiled, [binary.name for binary in compiled]


def nothing_while_serving(target):
    for family in ("conv", "slots", "moe", "block", "linear"):
        assert compiled_while_serving(family, CPU) == [], family


def no_delta_kernel_while_serving(target):
    assert compiled_while_serving("delta", CPU) == []


def no_ring_kernel_while_serving(target):
    """One warm-up covers few requests and many, with drafts and without."""
    steps = [RingCase("", lengths, held=[3] * len(lengths)) for lengths in ([4, 2], [4] * 100)]
    given = steps[0].arguments(CPU, "triton")
    ring, pools = (
        StateRing.empty(given["weights"], given["states"], 3),
        {n: given[n] for n in ("conv_states", "states")},
    )
    with mock.patch("tilestep._warmup.every_form", lambda *_: []):  # The check above has the plain ones.
        warmup(given["weights"], **pools, ring=ring, backend="triton")
    with watch_compiles() as compiled:
        for step in steps:
            given = step.arguments(CPU, "triton")
            step.run(given)
            step.run(replace(step, accepted=[1] * len(step.held)).arguments(CPU, "triton"))
            step.run({**given, "query_start_loc": None, **{n: given[n][: len(step.held)] for n in ("qkvz", "ba")}})
            run(RingAcceptCase("", step.lengths, held=step.held, accepted=[1] * len(step.held)))
            with_ring(gated_delta_ring_flush, {n: v for n, v in given.items() if n in FlushCall._fields})
    assert [binary.name for binary in compiled] == []


def flat_plan_cache(target):
    warm, later = plans_over_random_steps(CPU)
    assert later == warm < 200, (warm, later)
    with mock.patch.object(compiler, "compile_launch"):  # Other checks compile these.
        warm, later = plans_over_random_steps(CPU, whole_layer)
    assert later == warm < 400, (warm, later)


def launch_paths(target):
    """Triton's own launcher gets the same from our direct call as from its public path, which other releases take."""
    only_the_variant_that_runs()
    inputs = [case.arguments(CPU, "triton") for case in EVERY_KERNEL]
    with TemporaryDirectory() as folder, watch_compiles() as compiled:
        launches, runs, decodes = stub_cuda.install(target, Path(folder), compiled), [], []
        for tested in ([release(triton.__version__)], []):
            triton_compat.TESTED_LAUNCHERS = tested
            with assume(replace(target, index=0)), mock.patch.object(Target, "largest_cluster", 1):
                for case, arguments in zip(EVERY_KERNEL, inputs, strict=True):
                    case.run(arguments)
            runs.append(launches.copy())
            launches.clear()
            with assume(replace(target, index=0)):
                run(delta.update(delta.QWEN, 1))
            decodes.append(launches.pop())
    given = {value.data_ptr() for arguments in inputs for value in arguments.values() if torch.is_tensor(value)}
    weights = [arguments["weights"].w13 for arguments in inputs if "x" in arguments and "weights" in arguments]
    given |= {(w13 if torch.is_tensor(w13) else w13[0]).data_ptr() for w13 in weights}
    assert len(runs[0]) > len(EVERY_KERNEL)
    for direct, public in zip(*runs, strict=True):
        # Results and scratch are allocated anew. Triton adds two pointers of its own, which are null.
        for launch in (direct, public):
            assert all(launch.pointers[:-2]) and launch.stream == stub_cuda.STREAM, launch
            launch.pointers = [pointer in given and pointer for pointer in launch.pointers]
        assert direct == public
    # Only a tested release gives each of the 16 key heads a cluster, with a program for each value head.
    assert [(decode.setup[0], decode.cluster) for decode in decodes] == [(32, (2, 1, 1)), (16, None)]
    stacked = [w13.data_ptr() for w13 in weights if torch.is_tensor(w13)]
    assert stacked and all(any(address in launch.pointers for launch in runs[0]) for address in stacked)


def other_threads_do_not_wait(target):
    """While one thread compiles, another calls a compiled kernel with a new shape, which needs a new plan."""
    run(PrefillCase("", [2], 1024))
    compile_kernel, served = triton_compat.compile_kernel, []

    def compile_slowly(*arguments):
        other = Thread(target=lambda: served.append(run(PrefillCase("", [2, 1, 3], 1024, index_dtype=torch.int32))))
        forget_plans()
        other.start()
        other.join(60)
        assert not other.is_alive()
        return compile_kernel(*arguments)

    triton_compat.compile_kernel = compile_slowly
    run(UpdateCase("", [1], 1024))
    assert served


def jit_hook(target):
    """vLLM's JIT monitor listens to this hook. It hears of each kernel once."""
    heard = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **event: heard.append(event["fn"].name)
    with watch_compiles() as compiled:
        for _ in range(2):
            run(UpdateCase("", [1], 1024))
            forget_plans()
    assert heard == [binary.name for binary in compiled]


if __name__ == "__main__":
    chosen = TARGETS[sys.argv[2]]
    with assume(chosen), watch_compiles() as binaries:
        globals()[sys.argv[1]](chosen)
    assert binaries
    for each in binaries:
        assert each.metadata.shared <= chosen.shared_bytes, (each.name, each.metadata.shared)
        assert (getattr(each.metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS, each.name
