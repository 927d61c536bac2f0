import pytest

from tilestep.harness.families import CHECKS


@pytest.mark.parametrize("case", CHECKS, ids=lambda case: f"{case.family}: {case.label}")
def test_case_matches_the_oracle(case, where):
    case.verify(where.device, where.backend)
