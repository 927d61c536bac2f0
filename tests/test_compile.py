"""The kernels compile for GPUs that are not here, within their shared memory."""

import pytest
from helpers import ROOT, run_python

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles

CHECKS = [
    *(("every_kernel", target) for target in ("sm_80", "sm_90", "sm_100", "gfx942")),
    *(
        (check, "sm_90")
        for check in (
            "every_case",
            "ascend_kernels",
            "every_dtype_triple",
            "wide_accesses",
            "linear_scratch",
            "system_scope",
            "warm_layers",
            "nothing_while_serving",
        )
    ),
]


@pytest.mark.parametrize(("check", "target"), CHECKS)
def test_compiles_with_no_device(check, target):
    done = run_python(ROOT / "tests" / "compile_checks.py", check, target)
    assert done.returncode == 0, done.stderr[-4000:]
