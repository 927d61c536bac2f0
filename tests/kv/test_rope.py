"""`qk_norm_rope` on wrong values, odd layouts and wrong arguments. `tilestep check` covers its arithmetic."""

import pytest
import torch
from helpers import CPU, assert_same, spaced

from tilestep import Unsupported, qk_norm_rope
from tilestep.harness.families.rope.cases import RopeCase

CASE = RopeCase("", 4, 2, 1, 32, 8, (3, 3, 2))


def test_a_slot_or_a_position_out_of_range_touches_nothing_else(off_ascend, monkeypatch):
    given = CASE.arguments(off_ascend.device, off_ascend.backend)
    given["slots"][:] = torch.tensor([24, 2**40, -7, 23])  # The cache has 24.
    given["positions"][:, :2] = torch.tensor([-5, 2**40])
    before = given["kv_cache"].clone()
    assert qk_norm_rope(**given)[0].isfinite().all()
    assert (given["kv_cache"] != before).any(3).nonzero().tolist() == [[1, 0, 11]]
    monkeypatch.setenv("TILESTEP_CHECK_VALUES", "1")
    with pytest.raises(ValueError, match=r"positions\[0, 0\] is -5"):
        qk_norm_rope(**given)
    given["positions"].zero_()
    with pytest.raises(ValueError, match=r"slots\[0\] is 24"):
        qk_norm_rope(**given)


def test_a_nan_spoils_its_own_head_alone(off_ascend):
    given = CASE.arguments(off_ascend.device, off_ascend.backend)
    given["qkv"][1, 64 + 20] = torch.nan
    assert qk_norm_rope(**given)[0].view(4, 2, 32).isnan().sum(2).tolist() == [[0, 0], [0, 32], [0, 0], [0, 0]]


def test_any_strides_will_do(off_ascend):
    given, other = (CASE.arguments(off_ascend.device, off_ascend.backend) for _ in range(2))
    other |= {name: spaced(other[name]) for name in ("qkv", "q_weight", "k_weight", "cos_sin", "positions", "slots")}
    torch.testing.assert_close(qk_norm_rope(**other), qk_norm_rope(**given))
    torch.testing.assert_close(other["kv_cache"], given["kv_cache"])


def test_torch_compile_traces_it_whole():
    given, other = CASE.arguments(CPU), CASE.arguments(CPU)
    assert_same(torch.compile(CASE.run, fullgraph=True, backend="aot_eager")(other)[0], CASE.run(given)[0])
    assert_same(other["kv_cache"], given["kv_cache"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"qkv": given["qkv"][:, :64]}, "qkv has 64 columns"),
        (lambda given: {"qkv": given["qkv"][:, :32]}, "qkv has 32 columns"),
        (lambda given: {"qkv": None}, "qkv must be a tensor"),
        (lambda given: {"kv_cache": given["kv_cache"].half()}, "kv_cache has dtype float16"),
        (lambda given: {"kv_cache": spaced(given["kv_cache"])}, "contiguous heads"),
        (lambda given: {"cos_sin": given["cos_sin"][:, :7]}, "as many sines as cosines"),
        (lambda given: {"slots": given["slots"].repeat(2)}, "the number of slots is 8"),
        (lambda given: {"mrope_section": None}, "pass mrope_section too"),
        (lambda given: {"mrope_section": (4, 4)}, "expected three counts"),
        (lambda given: {"eps": -1}, "eps is -1"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(change, message):
    given = CASE.arguments(CPU)
    with pytest.raises(Unsupported, match=message):
        qk_norm_rope(**given | change(given))
