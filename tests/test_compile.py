"""The kernels compile for GPUs that are not here, within their shared memory."""

import shutil
from itertools import product

import pytest
from helpers import ROOT, run_python

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles

CHECKS = [
    *product(
        ("every_kernel", "every_format", "whole_block", "delta_rule", "projections", "speculation"),
        ("sm_80", "sm_90", "sm_100", "gfx942"),
    ),
    *product(("int4_projections", "nvfp4_projections"), ("sm_80", "sm_90")),
    *product(("around_the_layers",), ("sm_80", "sm_90", "sm_100", "gfx942")),
    ("old_card", "sm_75"),
    *(
        (check, "sm_90")
        for check in (
            "every_case",
            "every_narrow_case",
            "every_block_case",
            "every_delta_case",
            "every_ring_case",
            "verify_sums_as_decode",
            "every_linear_case",
            "ascend_kernels",
            "every_dtype_triple",
            "wide_accesses",
            "linear_scratch",
            "system_scope",
            "fused_fp8",
            "warm_layers",
            "nothing_while_serving",
            "no_delta_kernel_while_serving",
            "no_ring_kernel_while_serving",
            "flat_plan_cache",
            "launch_paths",
            "other_threads_do_not_wait",
            "jit_hook",
        )
    ),
]

# These reach into Triton's launcher and compiler, or show that each kernel compiles at all.
ON_EVERY_TRITON = [
    (check, "sm_90") for check in ("every_kernel", "launch_paths", "other_threads_do_not_wait", "jit_hook")
]


@pytest.mark.parametrize(
    ("check", "target"),
    [pytest.param(*each, marks=() if each in ON_EVERY_TRITON else pytest.mark.one_triton) for each in CHECKS],
)
def test_compiles_with_no_device(check, target):
    if check == "launch_paths" and not shutil.which("cc"):
        pytest.skip("Triton builds its launcher with a C compiler")
    done = run_python(ROOT / "tests" / "support" / "compile_checks.py", check, target)
    assert done.returncode == 0, done.stderr[-4000:]
