"""An engine that is not vLLM serves a whole decoder layer through `integrations.common`."""

import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from unittest import mock

import pytest
import torch
import toy_engine
from toy_engine import HIDDEN, Layer, serve, step_of

from tilestep import Unsupported
from tilestep._runtime.plans import forget_plans
from tilestep.integrations.common.decoder import Decoder, DecoderSpec, Sublayer
from tilestep.integrations.common.layers import DecoderLayer
from tilestep.integrations.common.policy import MAX_PROJECTED_TOKENS, Card, Policy
from tilestep.integrations.common.tally import Tally

FORCED = {"engine": "Toy", "card": Card("cpu"), "force": True}
STEPS = [step_of([2, 0], [3, 2]), step_of([0, 2], [1, 1]), step_of([1, 0], [MAX_PROJECTED_TOKENS, 1])]
# For each entry of the counts, the function that does its operator's work on the "torch" back end.
WORKERS = {
    "norm_linear": "tilestep.linear.torch_backend.norm_linear",
    "gdn": "tilestep.recurrent.gated_delta.torch_backend.run",
    "moe_block": "tilestep.moe.torch_backend.fused_moe",
}


@pytest.fixture(autouse=True)
def fresh_plans():
    """A plan keeps the function that it was made with."""
    torch.manual_seed(0)
    forget_plans()
    yield
    forget_plans()


def assert_serves_as_the_engine_does(tally, steps, backend="torch"):
    stock = Layer()
    layer = deepcopy(stock)
    forward = serve(layer, Policy(**FORCED, backend=backend), tally)
    for number, step in enumerate(steps):
        hidden, residual = torch.randn(2, sum(step.lengths), HIDDEN)
        given = hidden, residual if number else None, step
        got = forward(*given), layer.conv_states, layer.states
        torch.testing.assert_close(got, (stock.forward(*given), stock.conv_states, stock.states), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.interpreter)])
def test_prefill_decode_and_a_large_step_equal_the_engines_own(backend):
    tally = Tally("Toy")
    assert_serves_as_the_engine_does(tally, STEPS, backend)
    # The large step keeps the engine's matmuls, so its output projection is no call of ours.
    assert tally.served == {"layer_projections": 3, "norm_linear": 3 + 3 + 2, "gdn": 3, "moe_block": 3}
    assert not tally.handed_back


@pytest.mark.parametrize("operator", WORKERS)
def test_a_refused_call_is_counted_and_run_by_the_engine(operator):
    tally = Tally("Toy")
    with mock.patch(WORKERS[operator], side_effect=Unsupported("planted")):
        assert_serves_as_the_engine_does(tally, STEPS)
    assert tally.served[operator] == 0 and list(tally.snapshot()[operator]["reasons"]) == ["planted"]


@pytest.mark.parametrize("fault", [TypeError, ValueError])
@pytest.mark.parametrize("operator", WORKERS)
def test_a_fault_inside_an_operator_fails_the_request(operator, fault):
    tally = Tally("Toy")
    with mock.patch(WORKERS[operator], side_effect=fault("planted")), pytest.raises(fault, match="planted"):
        assert_serves_as_the_engine_does(tally, STEPS)
    assert not tally.handed_back


def test_unforced_the_advice_names_this_engine():
    with pytest.raises(Unsupported, match="faster than Toy's; TILESTEP_TOY_BACKEND=torch serves it"):
        serve(Layer(), Policy(engine="Toy", card=Card("cpu")), Tally("Toy"))


def test_the_toy_engine_is_short_and_loads_nothing_of_vllms():
    path = Path(toy_engine.__file__)
    code = f"import runpy, sys; runpy.run_path({str(path)!r}); print([name for name in sys.modules if 'vllm' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert len(path.read_text().splitlines()) < 150


@pytest.mark.parametrize(
    ("obstacle", "sums_ranks", "gains"),
    [(None, False, [True, True]), (None, True, [True, False]), ("it is repacked", False, [False, False])],
)
def test_a_dense_layer_keeps_the_engines_forward_in_a_step_of_which_nothing_would_be_ours(obstacle, sums_ranks, gains):
    linear = mock.Mock(obstacle=obstacle)
    half = Sublayer(mock.Mock(sums_ranks=sums_ranks), mock.Mock(), [linear], linear)
    spec = DecoderSpec(False, lambda _: half, lambda _: half)
    decoder = Decoder(None, spec, DecoderLayer(has_experts=False), Policy(**FORCED), Tally("Toy"))
    assert [decoder.gains(tokens) for tokens in (1, MAX_PROJECTED_TOKENS)] == gains
