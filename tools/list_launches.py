"""Print every launch that the operators plan for a device that need not be here, so that two trees can be compared.

    PYTHONPATH=before/src python tools/list_launches.py > before.txt
    PYTHONPATH=after/src python tools/list_launches.py > after.txt
    diff before.txt after.txt

The cases are those of `tilestep check` and `tilestep bench`, and the benchmarks' MoE layers in every format and size
class. Sizes are printed as expressions of the call's sizes, so a line stands for a whole size class. Arguments are
printed in order, with their tuples flattened and without their parameters' names, so renaming those changes no line.
"""

import argparse
import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, replace
from functools import cache, partial
from itertools import product
from typing import Any
from unittest import mock

import torch

from tilestep import BackendError, CommMethod, ExpertWeights
from tilestep._core.sizes import Size, TensorSpec
from tilestep._runtime import operator
from tilestep._runtime.compiler import compile_launch
from tilestep._runtime.launch import Fixed, Launch, Multiple, Pointer, Typed, pointers_in
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target, ascend_target, assume
from tilestep.formats import FORMATS, format_with_key
from tilestep.harness.cases import Case, Random
from tilestep.harness.explain.cards import CARDS
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.block.cases import BlockCase
from tilestep.harness.families.block.normed_cases import NormedCase
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.harness.families.moe.parallel import PARALLEL, ParallelCase
from tilestep.moe.router.router import Router
from tilestep.moe.weights.layout import Layout

TARGETS = {
    "sm_80": CARDS["A100"].target,
    "sm_90": CARDS["H100"].target,
    "ascend": ascend_target("Ascend910B3", 40),
}
CPU = torch.device("cpu")
FIRST_PARAMETER = {80: 0x160, 90: 0x210}  # Where a kernel's arguments begin in constant memory.
SIZE_CLASSES = [2**power for power in range(15)]


def empty(*sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return a tensor with no storage, since a real layer's weights take gigabytes."""
    return torch.empty(sizes, dtype=dtype, device="meta")


@cache
def empty_experts(layout: Layout, count: int, hidden: int, intermediate: int, dtype: torch.dtype) -> ExpertWeights:
    format = layout.format
    codes = empty(dtype=dtype if dtype in format.code_dtypes else format.code_dtypes[0])
    matrices = layout.matrices((2 if layout.gated else 1) * intermediate, hidden)
    pairs = zip(*(format.parts(codes, matrix) for matrix in matrices), strict=True)
    banks = [empty(count, *part.shapes[0], dtype=part.dtypes[0]) for pair in pairs for part in pair]
    biases = [empty(count, matrix.n, dtype=dtype) for matrix in matrices if layout.biased]
    return ExpertWeights._of(layout, [*banks, *biases])


def run_empty_layer(case: MoeCase, backend: str) -> None:
    """Call `fused_moe` or `moe_block` as a benchmark does, on tensors with no storage."""

    def experts(format: str, count: int, intermediate: int) -> ExpertWeights:
        layout = Layout(format_with_key(format), case.gated, case.interleaved, case.biased)
        return empty_experts(layout, count, case.hidden, intermediate, case.dtype)

    arguments: dict[str, Any] = {
        "x": empty(case.tokens, case.hidden, dtype=case.dtype),
        "weights": experts(case.format, case.experts, case.intermediate),
        "shared": experts(case.formats[1], 1, case.shared) if case.shared else None,
    }
    if isinstance(case, BlockCase):
        arguments["router"] = empty_router(case.routing, case.experts, case.hidden, case.top_k, case.dtype)
        arguments["shared_gate"] = empty(1, case.hidden, dtype=case.dtype) if case.shared_weighted else None
    else:
        arguments["topk_ids"] = empty(case.tokens, case.top_k, dtype=case.index_dtype)
        arguments["topk_weights"] = empty(case.tokens, case.top_k)
        arguments["shared_weight"] = empty(case.tokens, dtype=case.dtype) if case.shared_weighted else None
    case.run({**arguments, "activation": case.activation, "static_weights": True, "backend": backend})


@cache
def empty_router(routing: Any, experts: int, hidden: int, top_k: int, dtype: torch.dtype) -> Router:
    return routing.router(torch.empty(0, hidden, dtype=dtype), experts, top_k).to("meta")


def run_check(case: Case, backend: str) -> None:
    case.run(case.arguments(CPU, backend))


def run_benchmark(case: Case, backend: str) -> None:
    if type(case) in (MoeCase, BlockCase):
        run_empty_layer(case, backend)
    else:
        case.run(case.timed_arguments(CPU, backend))


def run_one_rank(case: ParallelCase, method: CommMethod, backend: str) -> None:
    whole, _, layer = case.build(CPU, backend, method=method)
    for tokens in (1, case.capacity):
        layer(**replace(whole, tokens=tokens).batch(Random(CPU, 0)))


def swept_layers() -> Iterator[tuple[str, MoeCase]]:
    """Yield each benchmarked MoE layer in every format and size class, with each kind of shared expert."""
    benchmarks = [case for family in ("moe", "block") for case in FAMILIES[family].benchmarks(True, False)]
    benchmarks = [case for case in benchmarks if not isinstance(case, NormedCase)]
    layers = {(case.family, case.hidden, case.intermediate, case.experts, case.top_k): case for case in benchmarks}
    formats = [*((name, torch.bfloat16) for name in FORMATS), ("float", torch.float32)]
    for (sizes, layer), (format, dtype) in product(layers.items(), formats):
        shared_experts = [(0, format), (layer.intermediate, format)]
        if isinstance(layer, BlockCase):  # Only a block plans its shared expert with the routed ones.
            shared_experts += [(2 * layer.intermediate, format), (layer.intermediate, "float"), (512, "fp8_block")]
        for (shared, shared_format), tokens in product(dict.fromkeys(shared_experts), SIZE_CLASSES):
            changes = {"shared": shared, "shared_format": shared_format, "shared_weighted": bool(shared)}
            label = f"{' '.join(map(str, sizes))}, {format}, {dtype}, shared {shared} {shared_format}, {tokens} tokens"
            yield label, replace(layer, tokens=tokens, format=format, dtype=dtype, **changes)


def cases(target: Target) -> Iterator[tuple[str, Callable[[str], None]]]:
    """Yield each case's label, and a function that calls its operator on a back end."""
    for name, family in FAMILIES.items():
        yield from ((f"check {name}: {case.label}", partial(run_check, case)) for case in family.checks)
        for case in (*family.benchmarks(True, False), *family.changing):
            if target.ascend and getattr(case, "method", None) is CommMethod.FUSED_MC2:
                continue
            if isinstance(case, NormedCase):  # Its arguments are drawn by routing through real weights.
                continue
            yield f"bench {name}: {case.label}", partial(run_benchmark, case)
    for case in PARALLEL:
        fuses = format_with_key(case.layer.format).inputs and not target.ascend
        for method in () if case.shared_ranks else (CommMethod.MC2, CommMethod.FUSED_MC2)[: 2 if fuses else 1]:
            yield f"parallel {method.name}: {case.label}", partial(run_one_rank, case, method)
    yield from ((f"sweep {label}", partial(run_empty_layer, case)) for label, case in swept_layers())


def show(value: Any) -> str:
    """Spell one value. A long expression becomes its value in this call, and a hash of its text."""
    if isinstance(value, Size):
        return value.text.replace(" ", "") if len(value.text) <= 60 else f"{value!r}#{digest(value.text)[:6]}"
    if isinstance(value, Pointer):
        place = value.operand or f"scratch@{show(value.offset)}"
        return f"{place}:{str(value.dtype).removeprefix('torch.')}{':aligned' * value.aligned}"
    return f"{show(value.value)}:x{value.of}" if isinstance(value, Multiple) else repr(value)


def leaves(value: Any, scalar_type: str) -> Iterator[tuple[bool, str]]:
    """Yield the values in one argument, each with whether it is compiled in."""
    if value is None or isinstance(value, Fixed):
        yield True, repr(value and value.value)
    elif isinstance(value, tuple):
        for item in value:
            yield from leaves(item, "i64")
    elif isinstance(value, Typed):
        yield False, f"{show(value.value)}:{value.type}"
    else:
        yield False, show(value) if isinstance(value, Pointer) else f"{show(value)}:{scalar_type}"


def values_of(launch: Launch, compiled_in: bool) -> list[str]:
    """Return a launch's constants, or else its run-time arguments, in the order of the kernel's parameters."""
    values: list[tuple[bool, str]] = []
    for parameter in launch.kernel.params:
        value = launch.args[parameter.name]
        values += leaves(Fixed(value) if parameter.is_constexpr else value, parameter.annotation_type or "fp32")
    return [text for fixed, text in values if fixed == compiled_in]


def describe(launch: Launch, order: Callable[[list[str]], list[str]]) -> str:
    options = {field.name: getattr(launch, field.name) for field in fields(launch) if field.default is not MISSING}
    options["wait"] = launch.wait.value
    options["early"] = [sorted(map(show, pointers_in(kind))) for kind in launch.early]
    arguments, constants = (" ".join(order(values_of(launch, compiled_in))) for compiled_in in (False, True))
    settings = " ".join(f"{name}={value}" for name, value in options.items() if value)
    grid = ",".join(map(show, launch.grid))
    return f"{launch.kernel.__name__} grid={grid} {settings} arguments=({arguments}) constants=({constants})"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe_code(launch: Launch, target: Target) -> str:
    """Hash a launch's SASS, which has no debug information, with each parameter's address replaced by its argument.

    The hash then survives a new order of parameters, and changes if an argument reaches another instruction.
    """
    binary, address, arguments = compile_launch(launch, target), FIRST_PARAMETER[int(target.arch)], {}
    for argument in values_of(launch, compiled_in=False):
        nbytes = 4 if argument.endswith((":i32", ":fp32")) else 8
        address += -address % nbytes
        arguments |= {f"c[0x0][{address + part:#x}]": f"{argument}+{part}" for part in range(0, nbytes, 4)}
        address += nbytes
    sass = re.sub(r"c\[0x0\]\[\w+\]", lambda found: arguments.get(found[0], found[0]), binary.asm["sass"])
    return f"sass={digest(sass)} lines={len(sass.splitlines())} shared={binary.metadata.shared}"


def plan(run: Callable[[str], None], target: Target) -> list[Pipeline]:
    """Return the pipelines that a case plans. None of them is compiled or run.

    A call's tensors and sizes are named after its fields, so that a new order of those fields changes no line.
    """
    pipelines: list[Pipeline] = []
    operators: list[Any] = []
    make_plan, stand_ins = operator.Operator._make_plan, operator.stand_ins

    def named_stand_ins(*arguments: Any) -> list[Any]:
        specs = stand_ins(*arguments)
        names = [*operators[-1]._fields, *(f"bundled{index}" for index in range(len(specs)))]
        for position, (name, spec) in enumerate(zip(names, specs, strict=False)):
            if isinstance(spec, Size):
                spec.text = name
            elif isinstance(spec, TensorSpec):
                specs[position] = replace(spec, operand=name)
                for kind, axis in product(("shape", "strides"), range(spec.dim())):
                    if isinstance(size := getattr(spec, kind)[axis], Size):
                        size.text = f"{name}.{kind}[{axis}]"
        return specs

    with (
        assume(target),
        mock.patch.object(
            operator.Operator, "_make_plan", lambda *given: operators.append(given[0]) or make_plan(*given)
        ),
        mock.patch.multiple(operator, stand_ins=named_stand_ins, overlap_check=lambda *_: lambda *_: None),
        mock.patch.object(Pipeline, "build", lambda one: pipelines.append(one) or (lambda *_: None)),
    ):
        run("ascend" if target.ascend else "triton")
    return pipelines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=TARGETS, default="sm_90")
    parser.add_argument("--only", default="", metavar="REGEX", help="plan only the cases whose labels match")
    parser.add_argument("--code", metavar="REGEX", help="also compile the kernels whose names match, and hash them")
    parser.add_argument("--sorted", action="store_true", help="sort the arguments, for kernels that reordered theirs")
    options = parser.parse_args()
    target, count = TARGETS[options.target], 0
    if options.code and target.ascend:
        parser.error("--code hashes SASS, so it needs an NVIDIA target")
    torch.set_num_threads(1)
    for label, run in cases(target):
        if not re.search(options.only, label):
            continue
        try:
            pipelines = plan(run, target)
        except BackendError:
            print(f"{label}: refused")
            continue
        for pipeline in pipelines:
            print(f"{label}: scratch={show(pipeline.scratch_bytes)}")
            for kind, launches in (("launch", pipeline.launches), ("variant", pipeline.variants)):
                for launch in launches:
                    print(f"  {kind} {describe(launch, sorted if options.sorted else list)}")
                    if options.code and re.search(options.code, launch.kernel.__name__):
                        print(f"    code {launch.kernel.__name__} {describe_code(launch, target)}")
            count += len(pipeline.launches)
    print(f"Planned {count} launches for {target.name}.", file=sys.stderr)


if __name__ == "__main__":
    main()
