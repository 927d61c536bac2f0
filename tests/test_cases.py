from contextlib import nullcontext

import pytest

from tilestep import BackendError
from tilestep.harness.families import CHECKS


@pytest.mark.parametrize("case", CHECKS, ids=lambda case: f"{case.family}: {case.label}")
def test_case_matches_the_oracle(case, where):
    refused = where.backend == "ascend" and not case.runs_on_ascend
    with pytest.raises(BackendError, match="does not serve") if refused else nullcontext():
        case.verify(where.device, where.backend)
