"""Whatever the kernel just before a call writes, the call sees: eagerly and in a CUDA graph.

Each operand in turn is zeroed, and then gets its values back from a kernel that writes them late. A CPU has no such
race, so there the same steps show that a call which read the zeros would give another result.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
from conftest import PLACES
from helpers import CPU, assert_same
from torch.utils._pytree import tree_leaves

from tilestep import CommMethod
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.plans import Bundle, forget_plans
from tilestep._runtime.target import kernel_target
from tilestep.harness.families.attention.cases import AttentionCase
from tilestep.harness.families.block.cases import BlockCase, RouteCase, Routing
from tilestep.harness.families.block.normed_cases import NormedCase
from tilestep.harness.families.conv import cases as conv
from tilestep.harness.families.delta import cases as delta
from tilestep.harness.families.delta.ring_cases import RING_POOLS, RingAcceptCase, RingCase, RingFlushCase
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.linear.head_cases import HeadCase
from tilestep.harness.families.linear.screen_cases import ScreenCase
from tilestep.harness.families.moe.cases import MoeCase, OneRankCase
from tilestep.harness.families.rope.cases import RopeCase
from tilestep.harness.families.slots.cases import OneTableCase
from tilestep.linear.projection import Projections

_LINEAR = LinearCase("norm_linear", 1, 256, [(64, "fp8_block"), (16, "fp8")], biased=True)
_ALONE = replace(_LINEAR, projections=[(64, "float")], hidden=512, normed=False, added=False)
_LAYER = {"format": "fp8_block", "shared": 128, "shared_weighted": True}
_ROUTING = Routing("sigmoid", biased=True, corrected=True)
_MOE, _BLOCK = MoeCase("fused_moe", 1, 256, 128, 4, 2, **_LAYER), BlockCase("moe_block", 1, 256, 128, 4, 2, **_LAYER)
_DELTA = {"heads": (1, 2, 32, 32), "bias": True}
_KEEPERS = (delta.CommitCase, RingAcceptCase, RingFlushCase)  # They take only the weights' sizes.
# The slowest to compile come first, so that several workers end together.
CASES = [
    delta.PrefillCase("gated_delta_fn, a long batch", [140, 1, 3], other_rows=2, **_DELTA),
    delta.PrefillCase("gated_delta_fn, a short batch", [70, 1, 3], checkpoints=[64, 1, 2], **_DELTA),
    *(replace(case, label=f"{case.label}, 300 tokens", tokens=300) for case in (_BLOCK, _MOE)),
    replace(_BLOCK, label="moe_block, 8 tokens", tokens=8, routing=_ROUTING, shared_format="float"),
    replace(_MOE, label="fused_moe, 8 tokens", tokens=8, format="int8", biased=True),
    OneRankCase("FUSED_MC2", 3, 256, 128, 4, 2, method=CommMethod.FUSED_MC2),
    OneRankCase("MC2", 3, 256, 128, 4, 2, method=CommMethod.MC2),
    *(replace(case, label=f"{case.label}, 1 token") for case in (_BLOCK, _MOE)),
    *(replace(_LINEAR, label=f"norm_linear, {tokens} tokens", tokens=tokens) for tokens in (1, 8, 100)),
    replace(_ALONE, label="a plain projection, 8 tokens", tokens=8),
    replace(_ALONE, label="an FP8 projection, 3 tokens", tokens=3, projections=[(64, "fp8_block")]),
    replace(_LINEAR, label="norm_linear in 4 bits", tokens=8, projections=[(64, "nvfp4"), (16, "int4 32 1")]),
    LinearCase("add_rms_norm", 8, 256),
    RouteCase("route", 40, 256, 8, 2, _ROUTING),
    delta.UpdateCase("gated_delta_update, 1 token", [1], **_DELTA),
    delta.UpdateCase("gated_delta_update, drafts", [3, 2], accepted=[2, 3], **_DELTA),
    delta.UpdateCase("gated_delta_update, 140 tokens", [1] * 140, **_DELTA),
    delta.CommitCase("gated_delta_commit", [3, 2], accepted=[3, 2], **_DELTA),
    RingCase("gated_delta_ring_update, drafts", [3, 2], held=[15, 4], accepted=[2, 3], **_DELTA),
    RingCase("gated_delta_ring_update, 2 tokens", [1, 1], held=[15, 4], flushes=[0], **_DELTA),
    RingCase("gated_delta_ring_update, 140 tokens", [1] * 140, held=[15, 4] * 70, flushes=range(0, 140, 2), **_DELTA),
    RingAcceptCase("gated_delta_ring_accept", [3, 2], held=[15, 4], accepted=[3, 2], **_DELTA),
    RingFlushCase("gated_delta_ring_flush", [1, 1], held=[15, 4], **_DELTA),
    HeadCase("shortlist_logits", 3, 256, 1000),
    ScreenCase("screened_logits", 3, 256, 1000, 2, torch.float32),
    NormedCase("norm_moe_block", 1, 256, 128, 4, 2, **_LAYER),
    AttentionCase("decode_attention", (70, 9), 4, 2, 64, 32, (2,)),
    RopeCase("qk_norm_rope", 3, 2, 1, 64, 8, (3, 3, 2)),
    conv.PrefillCase("causal_conv1d_fn", [40, 3], 64),
    conv.UpdateCase("causal_conv1d_update, 1 token", [1], 64),
    conv.UpdateCase("causal_conv1d_update, drafts", [3, 2], 64, form="packed", accepted=[2, 3], spare_columns=2),
    OneTableCase("compute_slot_mapping", [40, 1, 3]),
]
EVERY_CASE = pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
DESTINATIONS = ("counts", "out")  # A call must write these after the kernel before it has.


def with_every_index(case, arguments):
    """Masks, maps and counts that change no result, for the operators that take them."""
    if isinstance(case, OneRankCase | NormedCase) or not isinstance(case, MoeCase | RouteCase):
        return arguments
    device = arguments["x"].device
    more = {"active_mask": torch.ones(case.tokens, dtype=torch.bool, device=device)}
    if isinstance(case, MoeCase):
        more["expert_map"] = torch.arange(case.experts, dtype=torch.int32, device=device)
        more["counts"] = torch.full((case.experts,), -7, device=device)
    return {**arguments, **more}


class Trials:
    """One call, with the bytes of each of its operands and a copy of their first contents."""

    def __init__(self, case, arguments):
        self.case, self.arguments = case, with_every_index(case, arguments)
        self.operands, self.weights = {}, set()
        for name, value in self.arguments.items():
            bundle = Projections(value) if name == "projections" else value
            if isinstance(bundle, Bundle):
                parts = {f"{name}.{a}": b for a, b in zip(bundle._operand_names(), bundle._operands(), strict=True)}
            else:
                parts = {name: value}
            if isinstance(bundle, Bundle) or name in ("norm_weight", "shared_gate"):
                self.weights.update(parts)
            for label, part in parts.items():
                if torch.is_tensor(part):
                    self.operands[label] = part.new_empty(0, dtype=torch.uint8).set_(part.untyped_storage())
        self.fresh = {name: operand.clone() for name, operand in self.operands.items()}

    def restore(self):
        for name, operand in self.operands.items():
            operand.copy_(self.fresh[name])

    def outcome(self, name=None, write=None):
        """The bytes of the results and of every operand, after a call just before which `write` refills that one."""
        self.restore()
        if name is not None:
            self.operands[name].zero_()
            write(self.operands[name], self.fresh[name])
        pools = [self.arguments.get(name) for name in ("conv_state", "conv_states", "states", "kv_cache")]
        results = [result for result in tree_leaves([self.case.run(self.arguments), pools]) if result is not None]
        parts = [result.contiguous().view(-1).view(torch.uint8) for result in results]
        return torch.cat([*parts, *self.operands.values()])


@pytest.fixture
def trials_of():
    """Some weights are shared with other tests, so they get their values back whatever happens."""
    made = []
    yield lambda case, arguments: made.append(Trials(case, arguments)) or made[-1]
    for trials in made:
        trials.restore()


@pytest.fixture
def late_writer(monkeypatch):
    """It also keeps the operators from compiling their other size classes, which no trial runs."""
    if not kernel_target("triton", PLACES["gpu"].device).supports_pdl:
        pytest.skip("needs a card with programmatic dependent launch")
    from late_writer import write_late

    build = Pipeline.build
    monkeypatch.setattr(Pipeline, "build", lambda pipeline: pipeline.variants.clear() or build(pipeline))
    yield write_late
    forget_plans()


def stale_reads(trials, names, late_writer):
    """Each of these operands that a call did not see in time, with the circumstances."""
    want = trials.outcome()
    steps = [(name, releases) for name in names for releases in (False, True)]

    def run_all():
        return [trials.outcome(name, partial(late_writer, releases=releases)) for name, releases in steps]

    def wrong(outcomes, how):
        return {(*step, how) for step, got in zip(steps, outcomes, strict=True) if not torch.equal(got, want)}

    found = wrong(run_all(), "eager") | wrong(run_all(), "eager")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outcomes = run_all()
    for _ in range(4):
        graph.replay()
        found |= wrong(outcomes, "graph")
    return sorted(found)


@pytest.mark.gpu
@EVERY_CASE
def test_a_call_sees_what_the_kernel_before_it_wrote(gpu, case, trials_of, late_writer):
    trials = trials_of(case, case.arguments(gpu.device, gpu.backend))
    assert stale_reads(trials, trials.operands, late_writer) == []
    if case.takes_static_weights:  # That promise covers the weights and nothing else.
        trials = trials_of(case, case.timed_arguments(gpu.device, gpu.backend))
        others = [name for name in trials.operands if name not in trials.weights]
        assert stale_reads(trials, others, late_writer) == []
    if type(case) is RingCase:  # `settled` covers all but the tokens.
        trials = trials_of(case, case.timed_arguments(gpu.device, gpu.backend))
        assert stale_reads(trials, ["qkvz", "ba"], late_writer) == []


@pytest.mark.gpu
def test_the_trials_catch_a_weight_that_was_wrongly_called_static(gpu, trials_of, late_writer):
    trials = trials_of(_LINEAR, _LINEAR.timed_arguments(gpu.device, gpu.backend))
    assert ("projections.0.weight", True, "graph") in stale_reads(trials, ["projections.0.weight"], late_writer)


@EVERY_CASE
def test_every_operand_of_a_trial_shows_in_its_outcome(case, trials_of):
    trials = trials_of(case, case.arguments(CPU))
    want = trials.outcome()
    for name, operand in trials.operands.items():
        assert_same(trials.outcome(name, torch.Tensor.copy_), want)
        stale = trials.outcome(name, lambda target, source: None)
        unread = isinstance(case, _KEEPERS) and name in trials.weights
        unread |= isinstance(case, RingAcceptCase) and name in RING_POOLS
        if name not in DESTINATIONS and not unread:
            results = len(want) - sum(map(len, trials.operands.values()))
            assert operand.numel() and not torch.equal(stale[:results], want[:results]), name
